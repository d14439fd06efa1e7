"""Wang et al. (2017) and Zou, Xu and Liang (2019)."""

__all__: list[str] = []
