"""Finds the arrays of a run's state that are better stored with their blocks interleaved.

A table of action values has a block of entries for each action, and a step reads the same entry of
every block. Where each lane is at a different entry, that is a load and a cache line for each lane
and action. Stored as [entry, lane, block], it is one short vector for each lane.
"""

import math
from collections import defaultdict

from jaxgtd.engines.fused.graph import BOOL, Node, reachable
from jaxgtd.engines.fused.stages import Stages, needed
from jaxgtd.engines.fused.views import Memory


def interleaved(stages: Stages, in_lanes: int) -> dict[Memory, int]:
    """Return those arrays, each with its number of blocks."""
    distances: dict[tuple[Memory, Node], list[int]] = defaultdict(list)
    for node in needed(stages.step):
        if node.op == "read" and node.args and node.args[0].depends & in_lanes:
            distances[node.detail.memory, node.args[0]].append(node.detail.distance)
    found, fixed = {}, _used_at_fixed_places(stages)
    for (memory, _), each in distances.items():
        length = math.gcd(*(distance - each[0] for distance in each))
        one_from_each_block = length > 1 and length * len(each) == memory.size
        is_own_number = memory.space == "own" and memory.kind != BOOL
        if one_from_each_block and is_own_number and memory not in fixed:
            found[memory] = len(each)
    return found


def _used_at_fixed_places(stages: Stages) -> set[Memory]:
    """Return the arrays that need an entry's lanes side by side, to take them as one vector."""
    stores, roots = [*stages.step, *stages.fold], []
    if (refresh := stages.refresh) is not None:
        stores, roots = [*stores, *refresh.entries, *refresh.afterwards], [refresh.due]
    reads = [node for node in (*needed(stores), *reachable(roots)) if node.op == "read"]
    written = {store.memory for store in stores if store.offset is None}
    return written | {read.detail.memory for read in reads if not read.args}
