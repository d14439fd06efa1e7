"""`jaxgtd.run`, `solve`, `predict` and `bounds`: a sweep, joined with the papers' theorems."""

__all__: list[str] = []
