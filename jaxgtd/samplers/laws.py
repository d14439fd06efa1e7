"""Many discrete laws in one alias table."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgtd.kernels.draws import alias_draw, alias_rows, take_row
from jaxgtd.problems.arrays import Floats, Ints


class Laws(NamedTuple):
    spans: Any  # [law, 2]: its first slot, and how many it has
    slots: Any

    def draw(self, law: Array, word: Array) -> Array:
        first, count = take_row(self.spans, law)
        return alias_draw(self.slots, word, first, count)


def build_laws(entries: Iterable[tuple[Ints | int, Ints, Floats]], count: int) -> Laws:
    """Return `count` laws from (law, outcome, probability) arrays. A law may be left empty."""
    parts = (np.broadcast_arrays(*entry) for entry in entries)
    law, outcome, chance = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(law, kind="stable")
    order = order[chance[order] > 0]
    ends = np.searchsorted(law[order], np.arange(count + 1))
    spans = np.stack([ends[:-1], np.diff(ends)], axis=1).astype(np.int32)
    return Laws(spans, alias_rows(chance[order], outcome[order], ends))
