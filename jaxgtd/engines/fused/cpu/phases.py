"""Splits a step into phases, each of which becomes a short loop over many runs.

A step is mostly one chain: a word picks a row, which picks another, and the processor waits at each
link. It can start on the next runs meanwhile only if their instructions are near. So the chain is
cut wherever few values are alive, and those values pass through scratch memory.

Phases also lift work out of loops. A node's *level* says how often it must be computed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxgtd.engines.fused.graph import SETTING, TIME, Node, is_float, words_in
from jaxgtd.engines.fused.ordering import Branch, Item, Orderer, is_leaf, made_by
from jaxgtd.engines.fused.stages import Store, needed
from jaxgtd.engines.fused.views import Memory

# Once for a stream; at each of its steps; at each step of each of its settings.
FIXED, SHARED, OWN = range(3)

# A phase ends once its longest chain takes this long, if few enough values would have to be kept.
# The unit is about a cycle, and the delays are rough.
_CHAIN, _MOST_KEPT = 30, 14
_READ_DELAY, _FLOAT_DELAY = 30, 2


class Phase(NamedTuple):
    level: int
    items: list[Item]


class Phases(NamedTuple):
    phases: list[Phase]
    homes: dict[Node, Store]  # where each value that outlives its phase is kept
    vectors: dict[str, int]  # the size of each scratch space


def _used_by(item: Item) -> Iterator[Node]:
    """Yield the values that `item` takes from before it."""
    if isinstance(item, Branch):
        inside = {node for part in item.body for node in made_by(part)}
        uses = (node for part in (*item.body, *item.results) for node in _used_by(part))
        yield from (node for node in uses if node not in inside)
    else:
        args = item.needs if isinstance(item, Store) else item.args
        yield from (node for node in args if not is_leaf(node))


def _cut(items: Sequence[Item]) -> list[list[Item]]:
    last_use = {node: place for place, item in enumerate(items) for node in _used_by(item)}
    reads = {at: x for at, x in enumerate(items) if isinstance(x, Node) and x.op == "read"}
    last_read = {index: place for place, read in reads.items() for index in _used_by(read)}
    parts: list[list[Item]] = [[]]
    alive: set[Node] = set()
    depths: dict[Node, int] = {}
    chain = rows_end = 0
    for place, item in enumerate(items):
        # A cut among the reads of one row would move its index out of the lanes twice.
        attached = isinstance(item, Store) or (isinstance(item, Node) and item.op == "result")
        free = place > rows_end and not attached
        if free and chain >= _CHAIN and len(alive) <= _MOST_KEPT:
            parts.append([])
            depths, chain = {}, 0
        parts[-1].append(item)
        used = list(_used_by(item))
        if isinstance(item, Node):
            delay = _READ_DELAY if place in reads else _FLOAT_DELAY if is_float(item.kind) else 1
            depths[item] = delay + max((depths.get(node, 0) for node in used), default=0)
            chain = max(chain, depths[item])
        if place in reads:
            rows_end = max([rows_end, *(last_read[index] for index in used)])
        alive.update(node for node in made_by(item) if node in last_use)
        alive.difference_update(node for node in used if last_use[node] == place)
    return parts


def plan(stores: Sequence[Store], streams: int, settings: int) -> Phases:
    """Return the phases of a step, for loops over this many tiles of streams and of settings."""

    def level(node: Node) -> int:
        if settings == 1:
            return OWN if node.depends & TIME else FIXED
        return OWN if node.depends & SETTING else SHARED if node.depends & TIME else FIXED

    nodes, lifted = needed(stores), defaultdict(list)
    for node in nodes:
        for arg in node.args:
            if level(arg) < level(node):
                lifted[level(arg)].append(arg)
    for node in (node for store in stores for node in store.needs):
        lifted[level(node)].append(node)
    # An update may read the old shared state, so that is overwritten last.
    last: list[Item] = [s for s in stores if s.memory.space == "shared" and settings > 1]
    own = [store for store in stores if store.memory.space == "own" or settings == 1]
    orderer, done = Orderer(nodes, level), set[Node]()
    phases = [Phase(FIXED, [*orderer.nodes(lifted[FIXED], done)])]
    for depth, items, turns in (
        (SHARED, orderer.nodes(lifted[SHARED], done), streams),
        (OWN, orderer.with_stores(own, done), streams * settings),
    ):
        phases += [Phase(depth, part) for part in (_cut(items) if turns > 1 else [[*items]])]
    return _with_scratch([*phases, Phase(SHARED, last)])


def _with_scratch(phases: Sequence[Phase]) -> Phases:
    made = {n: at for at, (_, items) in enumerate(phases) for item in items for n in made_by(item)}
    uses = (
        (at, n) for at, (_, items) in enumerate(phases) for item in items for n in _used_by(item)
    )
    homes, vectors = {}, {"by_stream": 0, "by_run": 0}
    for node in dict.fromkeys(node for at, node in uses if made[node] < at):
        space = "by_run" if phases[made[node]].level == OWN else "by_stream"
        homes[node] = Store(Memory(space, vectors[space], (), node.kind), 0, node)
        vectors[space] += words_in(node.kind)

    def kept(item: Item) -> list[Item]:
        return [item, *(homes[node] for node in made_by(item) if node in homes)]

    filled = (Phase(depth, [*itertools.chain(*map(kept, items))]) for depth, items in phases)
    return Phases([phase for phase in filled if phase.items], homes, vectors)
