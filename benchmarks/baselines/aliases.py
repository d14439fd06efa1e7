"""Alias tables for the compiled baselines."""

import numpy as np

from jaxgtd.kernels import alias_table


def alias_slots(chances):
    """Return [row, slot, 3]: a threshold, the outcome for a word below it, and the other one."""
    return np.stack([alias_table(distribution) for distribution in chances])
