"""The two papers' claims, each tested by ordinary sweeps against criteria fixed in the code."""

__all__: list[str] = []
