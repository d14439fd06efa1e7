"""Statistics of errors across seeds, for jaxgtd's results or anyone's arrays.

Importing this loads neither JAX nor matplotlib. The plots are in `jaxgtd.analysis.plots`.
"""

from jaxgtd.analysis.rates import find_plateau, fit_rate, local_slopes

__all__ = ["find_plateau", "fit_rate", "local_slopes"]
