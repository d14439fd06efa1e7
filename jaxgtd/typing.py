"""The kinds of array and tree that the package passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = np.ndarray  # always float64, which NumPy's stubs lose track of
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
PyTree = Any  # arrays, in any nesting of containers that JAX knows
