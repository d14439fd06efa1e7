"""Emits ordered nodes and stores: all that touches memory, and branches."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxgtd.engines.fused.graph import BOOL, FLOAT, INT, Node
from jaxgtd.engines.fused.instructions import SCALARS, Code
from jaxgtd.engines.fused.ordering import PIECE, Branch, Item
from jaxgtd.engines.fused.stages import Store
from jaxgtd.engines.fused.views import Memory

# A stored value is read back, instead of kept in a register, after this many lines.
_NEAR = 40


class Place(NamedTuple):
    """Where a space is, for the runs in the lanes."""

    pointer: str
    stride: int  # words from one element to the next
    common: bool  # one word serves all lanes; otherwise each has its own, side by side


class Emitter:
    """The values at hand in one stretch of code."""

    def __init__(
        self,
        code: Code,
        in_lanes: int,
        places: Mapping[str, Place],
        time: str,
        kept: Mapping[Node, Store],
    ) -> None:
        """`in_lanes` is STREAM or SETTING. `kept` says where earlier phases left their values."""
        self.code, self.in_lanes, self.places, self.time = code, in_lanes, places, time
        self._names: dict[Any, Any] = {}
        self._kept = kept
        self._homes: dict[Node, tuple[Store, int]] = {}  # each with the line of its store

    def emit(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(item, Store):
                self._store(item, self._value(item.value))
                if item.offset is None:
                    self._homes[item.value] = item, len(self.code.lines)
            elif isinstance(item, Branch):
                self._branch(item)
            elif item.op == "read":
                self._names[item] = self._read(item, *item.detail)
            else:
                self._names[item] = self._operation(item)

    def _operation(self, node: Node) -> str:
        self.code.end_long_block()
        names = {arg: self._value(arg) for arg in dict.fromkeys(node.args)}
        return self.code.operation(node, [names[arg] for arg in node.args])

    def _value(self, node: Node) -> str:
        if node.known:
            return self.code.constant(node)
        if node.op == "time":
            return self.time
        if node.op == "read" and not node.args:
            # Settings are few, and tend to scale whole arrays, so they are worth a register.
            if node not in self._names or node.detail[0].space not in ("settings", "scheduled"):
                self._names[node] = self._load(node, *node.detail)
            return self._names[node]
        store, line = self._homes.get(node, (None, 0))
        if node in self._names and (store is None or len(self.code.lines) - line <= _NEAR):
            return self._names[node]
        store = store or self._kept[node]
        return self._load(node, store.memory, store.distance)

    def _address(self, memory: Memory, distance: int, base: str = "") -> str:
        place = self.places[memory.space]
        return self.code.address(base or place.pointer, (memory.start + distance) * place.stride)

    def _load(self, node: Node, memory: Memory, distance: int, base: str = "") -> str:
        code, address = self.code, self._address(memory, distance, base)
        if self.places[memory.space].common:
            return code.splat(node.kind, code.let(f"load {SCALARS[node.kind]}, ptr {address}"))
        # Volatile, or LLVM would merge the loads of one element and then spill the result.
        kind = INT if node.kind == BOOL else node.kind
        value = code.let(
            f"load volatile {code.vector(kind)}, ptr {address}, align {4 * code.lanes}"
        )
        if node.kind == BOOL:
            return code.let(f"icmp slt {code.vector(INT)} {value}, zeroinitializer")
        return value

    def _bases(self, space: str, offset: Node) -> list[str]:
        """Return the space's pointer moved by `offset`: one for each lane, or one if they agree."""
        if (space, offset) not in self._names:
            code, place, vector = self.code, self.places[space], self._value(offset)
            bases = []
            for lane in range(code.lanes if offset.depends & self.in_lanes else 1):
                index = code.let(f"zext i32 {code.lane(INT, vector, lane)} to i64")
                base = code.address(place.pointer, index, place.stride)
                bases.append(base if place.common else code.address(base, lane))
            self._names[space, offset] = bases
        return self._names[space, offset]

    def _read(self, node: Node, memory: Memory, distance: int) -> str:
        code, bases = self.code, self._bases(memory.space, node.args[0])
        if len(bases) == 1:
            return self._load(node, memory, distance, bases[0])
        if not self.places[memory.space].common:
            addresses = (self._address(memory, distance, base) for base in bases)
            loads = (code.let(f"load {SCALARS[node.kind]}, ptr {at}") for at in addresses)
            return code.from_lanes(node.kind, loads)
        piece, column = divmod(distance, PIECE)
        key = memory, node.args[0], piece
        if key not in self._names:
            self._names[key] = self._columns(
                [self._address(memory, piece * PIECE, b) for b in bases]
            )
        return code.let(
            f"bitcast {code.vector(FLOAT)} {self._names[key][column]} to {code.vector(node.kind)}"
        )

    def _columns(self, addresses: list[str]) -> list[str]:
        """Load four words for each lane, and transpose them: much faster than four gathers."""
        code = self.code

        def joined(parts: list[str]) -> str:
            if len(parts) == 1:
                return code.let(f"load <{PIECE} x float>, ptr {parts[0]}, align 4")
            half = len(parts) // 2
            halves = joined(parts[:half]), joined(parts[half:])
            return code.shuffle(f"<{half * PIECE} x float>", *halves, range(len(parts) * PIECE))

        def mixed(first: str, second: str, *picks: int) -> str:
            # Shuffles that stay within groups of four are the cheap ones.
            within = [pick % PIECE + pick // PIECE * code.lanes for pick in picks]
            order = [group + pick for group in range(0, code.lanes, PIECE) for pick in within]
            return code.shuffle(code.vector(FLOAT), first, second, order)

        a, b, c, d = (joined(addresses[row::PIECE]) for row in range(PIECE))
        pairs = [(mixed(a, b, *p), mixed(c, d, *p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mixed(*pair, *p) for pair in pairs for p in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _store(self, store: Store, value: str) -> None:
        self.code.end_long_block()
        code, kind = self.code, store.value.kind
        if kind == BOOL:
            kind, value = INT, code.let(f"sext {code.vector(BOOL)} {value} to {code.vector(INT)}")
        bases = [""] if store.offset is None else self._bases(store.memory.space, store.offset)
        for lane, base in enumerate(bases):
            address = self._address(store.memory, store.distance, base)
            if len(bases) == 1:
                # Volatile spares LLVM a long and fruitless search for stores to merge.
                place = f"ptr {address}, align {4 * code.lanes}"
                code.do(f"store volatile {code.vector(kind)} {value}, {place}")
            else:
                code.do(f"store {SCALARS[kind]} {code.lane(kind, value, lane)}, ptr {address}")

    def _branch(self, branch: Branch) -> None:
        code = self.code
        merging = [result for result in branch.results if result not in branch.in_place]
        others = [self._value(result.args[2]) for result in merging]
        wanted, before = code.any_lane(self._value(branch.results[0].args[0])), code.block
        with code.seldom(wanted):
            inside = Emitter(code, self.in_lanes, self.places, self.time, self._kept)
            inside._names = dict(self._names)
            inside._homes = {node: (store, -_NEAR) for node, (store, _) in self._homes.items()}
            inside.emit(branch.body)
            # Every result is worked out before any is stored, since one may need another's place.
            values = {result: inside._operation(result) for result in branch.results}
            for result, store in branch.in_place.items():
                inside._store(store, values[result])
            taken = code.block
        for result, other in zip(merging, others, strict=True):
            sources = f"[{other}, %{before}], [{values[result]}, %{taken}]"
            self._names[result] = code.let(f"phi {code.vector(result.kind)} {sources}")
        for result, store in branch.in_place.items():
            self._homes.pop(result.args[2], None)
            self._homes[result] = store, 0
