"""The loops round a program's stages, as one LLVM function.

    for each period of FOLD_EVERY steps that the span touches:
        for each step: tabulate the schedule of every setting
        for each tile of streams:
            for each step:
                all that does not depend on the setting: the noise, the sample
                for each tile of settings: the update
            fold, if the period is complete

A tile of the axis that is in the lanes is a vector's worth, and a tile of the other is just one.
"""

from collections import defaultdict
from typing import NamedTuple

from jaxgtd.engines.fused.emitter import Emitter, Place
from jaxgtd.engines.fused.graph import INT, SETTING, STREAM, TIME, Node
from jaxgtd.engines.fused.instructions import Code
from jaxgtd.engines.fused.ordering import Orderer
from jaxgtd.engines.fused.stages import Stages, Store, needed
from jaxgtd.engines.fused.views import SPACES
from jaxgtd.engines.program import FOLD_EVERY

_FLUSH_X86 = 0x8040  # MXCSR: flush results to zero, and read denormal inputs as zero
_FLUSH_ARM = 1 << 24  # FPCR: both at once


class Layout(NamedTuple):
    """How a block's runs are dealt to lanes."""

    settings: int
    streams: int
    lanes: int
    in_lanes: int  # STREAM or SETTING

    @property
    def stream_width(self) -> int:
        return self.lanes if self.in_lanes == STREAM else 1

    @property
    def setting_width(self) -> int:
        return self.lanes // self.stream_width

    @property
    def stream_tiles(self) -> int:
        return -(-self.streams // self.stream_width)

    @property
    def setting_tiles(self) -> int:
        return -(-self.settings // self.setting_width)

    @property
    def setting_row(self) -> int:
        """The words that hold one number of every setting: a whole count of vectors."""
        return -(-self.settings // self.lanes) * self.lanes


def _flat(emitter: Emitter, stores: list[Store]) -> None:
    emitter.emit(Orderer(needed(stores), lambda _: 0).with_stores(stores, set()))


class _Loops:
    def __init__(self, stages: Stages, layout: Layout) -> None:
        self.stages, self.layout, self.code = stages, layout, Code(layout.lanes)

    def _time(self, t: str) -> str:
        return self.code.splat(INT, self.code.let(f"trunc i64 {t} to i32"))

    def _tile(self, space: str, index: str, base: str = "", tiles: int = 1) -> Place:
        words = self.stages.words(space) * self.layout.lanes * tiles
        return Place(self.code.address(base or f"%{space}", index, words), self.layout.lanes, False)

    def _settings(self, t: str, index: str | int, width: int) -> dict[str, Place]:
        code, row = self.code, self.layout.setting_row
        bases = {"settings": "%settings"}
        if t:
            turn = code.let(f"urem i64 {t}, {FOLD_EVERY}")
            bases["scheduled"] = code.address(
                "%scheduled", turn, self.stages.words("scheduled") * row
            )
        return {
            space: Place(code.address(base, index, width), row, width == 1)
            for space, base in bases.items()
        }

    def _level(self, node: Node) -> int:
        """Return 0 for a node that lasts for a tile of streams, 1 for a step, 2 for a setting."""
        if self.layout.setting_tiles == 1:
            return 2 if node.depends & TIME else 0
        return 2 if node.depends & SETTING else 1 if node.depends & TIME else 0

    def _steps(self, emitter: Emitter, own: str, start: str, stop: str) -> None:
        code, layout, stores = self.code, self.layout, self.stages.step
        nodes = needed(stores)
        once = [s for s in stores if s.memory.space == "shared" and layout.setting_tiles > 1]
        each = [s for s in stores if s.memory.space == "own" or layout.setting_tiles == 1]
        lifted = defaultdict(list)
        for node in nodes:
            for arg in node.args:
                if self._level(arg) < self._level(node):
                    lifted[self._level(arg)].append(arg)
        for node in (node for store in stores for node in store.needs):
            lifted[self._level(node)].append(node)
        orderer, done = Orderer(nodes, self._level), set[Node]()
        emitter.emit(orderer.nodes(lifted[0], done))
        with code.loop(start, stop) as t:
            step = emitter.inner(self._time(t))
            step.emit(orderer.nodes(lifted[1], done))
            with code.loop(0, layout.setting_tiles) as tile:
                places = self._settings(t, tile, layout.setting_width)
                update = step.inner(own=self._tile("own", tile, own), **places)
                update.emit(orderer.with_stores(each, done))
            step.emit(once)

    def period(self, start: str, stop: str) -> None:
        code, layout = self.code, self.layout
        fixed = {space: Place(f"%{space}", 1, True) for space in ("tables", "constants")}
        with code.loop(start, stop) as t, code.loop(0, layout.setting_row // layout.lanes) as tile:
            places = fixed | self._settings(t, tile, layout.lanes)
            _flat(Emitter(code, SETTING, places, self._time(t)), self.stages.schedule)
        with code.loop(0, layout.stream_tiles) as tile:
            places = fixed | {space: self._tile(space, tile) for space in ("streams", "shared")}
            emitter = Emitter(
                code, layout.in_lanes, places | self._settings("", 0, layout.setting_width)
            )
            own = self._tile("own", tile, tiles=layout.setting_tiles).pointer
            self._steps(emitter.inner(), own, start, stop)
            due = code.let(f"icmp eq i64 {code.let(f'urem i64 {stop}, {FOLD_EVERY}')}, 0")
            with code.seldom(due), code.loop(0, layout.setting_tiles) as setting:
                _flat(emitter.inner(own=self._tile("own", setting, own)), self.stages.fold)


def _set_mode(code: Code, architecture: str, mode: str = "") -> str:
    """Flush denormals to zero as XLA does, and return the old mode; or put `mode` back."""
    if architecture == "x86_64":
        slot = mode if mode else code.let("alloca i32")
        if mode:
            return code.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", mode))
        flushing = code.let("alloca i32")
        code.call("void", "llvm.x86.sse.stmxcsr", ("ptr", slot))
        bits = code.let(f"or i32 {code.let(f'load i32, ptr {slot}')}, {_FLUSH_X86}")
        code.do(f"store i32 {bits}, ptr {flushing}")
        code.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", flushing))
        return slot
    if architecture in ("aarch64", "arm64"):
        old = mode or code.call("i64", "llvm.aarch64.get.fpcr")
        new = mode or code.let(f"or i64 {old}, {_FLUSH_ARM}")
        code.call("void", "llvm.aarch64.set.fpcr", ("i64", new))
        return old
    return ""


def module(stages: Stages, layout: Layout, architecture: str) -> str:
    """Return the IR of `advance(*spaces, start, stop)`, which needs start < stop."""
    loops = _Loops(stages, layout)
    code = loops.code
    mode = _set_mode(code, architecture)
    first = code.let(f"udiv i64 %start, {FOLD_EVERY}")
    last = code.let(f"udiv i64 {code.let(f'add i64 %stop, {FOLD_EVERY - 1}')}, {FOLD_EVERY}")
    with code.loop(first, last) as period:
        low = code.let(f"mul i64 {period}, {FOLD_EVERY}")
        high = code.let(f"add i64 {low}, {FOLD_EVERY}")
        start = code.call("i64", "llvm.smax.i64", ("i64", low), ("i64", "%start"))
        stop = code.call("i64", "llvm.smin.i64", ("i64", high), ("i64", "%stop"))
        loops.period(start, stop)
    _set_mode(code, architecture, mode)
    pointers = ", ".join(f"ptr noalias %{space}" for space in SPACES)
    # Without this, LLVM halves vectors of 512 bits on processors that have them.
    width = f'"min-legal-vector-width"="{32 * layout.lanes}"'
    head = f"define void @advance({pointers}, i64 %start, i64 %stop) nounwind {width} {{"
    return "\n".join([*sorted(code.declarations), head, *code.lines, "  ret void", "}"])
