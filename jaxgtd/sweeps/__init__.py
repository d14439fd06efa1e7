"""From a description to a result. `driver` reads top to bottom.

Data flows one way, through `config`, `planning`, `exact`, `storage` and `execution`.
"""

__all__: list[str] = []
