"""Many discrete distributions in one alias table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgtd.kernels.draws import alias_draw, alias_rows, take_row
from jaxgtd.samplers.base import STATIC
from jaxgtd.typing import Floats, Ints


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Distributions:
    spans: Any  # [distribution, 2]: its first slot, and how many it has
    slots: Any
    starts: int = field(metadata=STATIC)  # how many distributions, one for each problem, come first
    size: int = field(metadata=STATIC)  # the slots in each of the others, or 0 if that varies

    def draw(self, distribution: Array, word: Array) -> Array:
        first, count = take_row(self.spans, distribution)
        return alias_draw(self.slots, word, first, count)

    def draw_from_row(self, row: Array, word: Array) -> Array:
        """Draw from one of the distributions that follow the starts."""
        if not self.size:
            return self.draw(self.starts + row, word)
        # Working the first slot out spares the step a wait for memory.
        before = len(self.slots) - (len(self.spans) - self.starts) * self.size
        return alias_draw(self.slots, word, before + row * self.size, self.size)


def build_distributions(
    entries: Iterable[tuple[Ints | int, Ints, Floats]], starts: int, rows: int
) -> Distributions:
    """Return `starts + rows` distributions, some maybe empty, from (number, outcome, chance)."""
    parts = (np.broadcast_arrays(*entry) for entry in entries)
    distribution, outcome, chance = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(distribution, kind="stable")
    order = order[chance[order] > 0]
    ends = np.searchsorted(distribution[order], np.arange(starts + rows + 1))
    spans = np.stack([ends[:-1], np.diff(ends)], axis=1).astype(np.int32)
    sizes = np.unique(spans[starts:, 1])
    slots = alias_rows(chance[order], outcome[order], ends)
    return Distributions(spans, slots, starts, int(sizes[0]) if sizes.size == 1 else 0)
