"""From a description, through blocks of runs, to a result. The public names are in `jaxgtd`."""

__all__: list[str] = []
