"""A program as three graphs, each a list of stores: its schedule, its step and its fold."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxgtd.engines.fused.elementwise import convert
from jaxgtd.engines.fused.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    TIME,
    WORD,
    Graph,
    Node,
    Unsupported,
    reachable,
)
from jaxgtd.engines.fused.interpreter import Interpreter, kind_of
from jaxgtd.engines.fused.views import SPACES, Memory, Value, View, boxed, dense
from jaxgtd.engines.program import PyTree
from jaxgtd.engines.tracing import Stage, Traced

# Tables start on a cache line, so that rows of 16 numbers do not straddle two.
LINE_WORDS = 16


class Store(NamedTuple):
    memory: Memory
    distance: int
    value: Node
    offset: Node | None = None

    @property
    def needs(self) -> tuple[Node, ...]:
        return (self.value,) if self.offset is None else (self.value, self.offset)


@dataclasses.dataclass(frozen=True)
class Stages:
    """All that the engine needs to know of a program. It holds for any block shape."""

    memories: dict[str, list[Memory]]  # by space, in the order of the leaves
    schedule: list[Store]
    step: list[Store]
    fold: list[Store]

    def words(self, space: str) -> int:
        return max((memory.start + memory.size for memory in self.memories[space]), default=0)

    @functools.cached_property
    def operations(self) -> int:
        """The count of scalar operations in a step."""
        return len(needed(self.step))


def needed(stores: Sequence[Store]) -> list[Node]:
    return reachable(node for store in stores for node in store.needs)


def _allot(space: str, tree: PyTree) -> list[Memory]:
    memories, start = [], 0
    for leaf in jax.tree.leaves(tree):
        memories.append(Memory(space, start, leaf.shape, kind_of(leaf.dtype)))
        if leaf.size >= 2**31:
            raise Unsupported("has an array of 2³¹ numbers or more")
        start += leaf.size + (-leaf.size % LINE_WORDS if space == "tables" else 0)
    return memories


def _held(node: Node) -> Node:
    """Return `node` as a word in a register. A plain read is made at its use: maybe too late."""
    node = convert(node, WORD) if node.kind == BOOL else node
    return node.graph.node("hold", node.kind, (node,)) if node.op == "read" else node


def _stores(graph: Graph, memory: Memory, value: Value) -> list[Store]:
    if isinstance(value, View) and value.memory is memory and value.whole:
        return [
            Store(memory, distance, _held(node), _held(write.offset.node))
            for write in value.writes
            for distance, node in write.values.items()
        ]
    pairs = zip(dense(value).flat, dense(View.of(graph, memory)).flat, strict=True)
    return [Store(memory, at, _held(new)) for at, (new, old) in enumerate(pairs) if new is not old]


def _contract(stores: list[Store]) -> None:
    """Fuse each product into the sum that is its only user.

    A product with two users must be rounded once for both, or q − max(q) might never be 0.
    """
    nodes = needed(stores)
    users = Counter(arg for node in nodes for arg in node.args)
    users.update(node for store in stores for node in store.needs)
    for node in nodes:
        if node.op in ("add", "sub") and node.kind in (FLOAT, DOUBLE):
            sides = [s for s in (0, 1) if node.args[s].op == "mul" and users[node.args[s]] == 1]
            if sides:
                side, minus = sides[-1], node.op == "sub"
                node.args = (*node.args[side].args, node.args[1 - side])
                node.op, node.detail = "fma", (minus and side == 1, minus and side == 0)


def lower(traced: Traced) -> Stages:
    """Return the graphs of a program, or raise `Unsupported`."""
    memories = {space: _allot(space, traced.parts.get(space)) for space in SPACES}

    def lowered(*stages: Stage) -> list[Store]:
        graph = Graph()
        interpreter = Interpreter(graph, memories["constants"])
        values: dict[str, list[Value]] = {
            space: [View.of(graph, memory) for memory in memories[space]] for space in SPACES
        }
        values["time"] = [boxed(graph.node("time", INT, depends=TIME))]
        for jaxpr, reads, writes in stages:
            results = interpreter.run(jaxpr, [value for part in reads for value in values[part]])
            values[writes[0]] = results  # the noise, for the step that follows it
        pairs = zip((memory for part in writes for memory in memories[part]), results, strict=True)
        stores = [store for pair in pairs for store in _stores(graph, *pair)]
        _contract(stores)
        return stores

    step = lowered(traced.noise, traced.step)
    return Stages(memories, lowered(traced.schedule), step, lowered(traced.fold))
