"""The bounds of Wang et al. (2017), for a sweep's cells."""

from jaxgtd.sweeps.bound_table import Bound

BOUNDS: dict[str, Bound] = {}
