"""Predictions and bounds, as variables of a result."""

from typing import Any

from jaxgtd.sweeps.plan import Plan


def forecast_variables(plan: Plan) -> dict[str, Any]:
    return {}
