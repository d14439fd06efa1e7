"""Exact answers in float64, independent of the simulations that are checked against them."""

__all__: list[str] = []
