"""Metrics: what is measured of each run. A built-in one is an entry in a module's `METRICS`."""

from jaxgtd.metrics import errors, rewards
from jaxgtd.metrics.users import Metric

__all__ = ["Metric"]  # as jaxgtd.Metric

BUILT_IN = {metric.name: metric for module in (errors, rewards) for metric in module.METRICS}
