"""What a competent user would write without jaxgtd.

Each module has `prepare(workload)`, which returns a `Contender`. GTD2 averages both of its
vectors, as jaxgtd does, since the gap needs both. A baseline that cannot run here raises `Skipped`.
"""


class Skipped(Exception):
    """The message says what is missing."""
