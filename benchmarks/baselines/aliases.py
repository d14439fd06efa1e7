"""Alias tables for the compiled baselines."""

import numpy as np

from benchmarks.workloads import STATES
from jaxgtd.kernels import alias_table


def alias_tables(chances):
    """Return each slot's chance of its own outcome, and its other outcome, for rows of laws."""
    slots = np.stack([alias_table(law) for law in chances.reshape(-1, chances.shape[-1])])
    keep, other = slots[..., 0] / 2**32, slots[..., 2]
    return keep.reshape(chances.shape).astype(np.float32), other.reshape(chances.shape).astype(
        np.int32
    )


def behaviour_tables(mdp):
    """Return tables that draw an action and a successor at once, as an index into both."""
    return alias_tables(mdp.chances.reshape(STATES, -1))
