"""The bounds of Zou, Xu and Liang (2019), for a sweep's cells."""

from jaxgtd.sweeps.bound_table import Bound

BOUNDS: dict[str, Bound] = {}
