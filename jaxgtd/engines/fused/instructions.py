"""Words each operation in LLVM's vector IR, which is the same for every processor."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from jaxgtd.engines.fused.graph import BOOL, DOUBLE, FLOAT, INT, WORD, Kind, Node

SCALARS = {BOOL: "i1", INT: "i32", WORD: "i32", FLOAT: "float", DOUBLE: "double"}
_SUFFIXES = {FLOAT: "f32", DOUBLE: "f64"}
_INTRINSICS = {"abs": "fabs"} | {
    name: name for name in ("sqrt", "floor", "ceil", "round", "roundeven", "copysign")
}
# For floats, signed integers, and unsigned integers or truth values.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_CONVERSIONS = {
    (INT, FLOAT): "sitofp",
    (INT, DOUBLE): "sitofp",
    (WORD, FLOAT): "uitofp",
    (FLOAT, INT): "fptosi",
    (FLOAT, WORD): "fptoui",
    (FLOAT, DOUBLE): "fpext",
    (DOUBLE, FLOAT): "fptrunc",
}
_SELDOM = '!{!"branch_weights", i32 1, i32 2000}'
# LLVM's time to compile a basic block grows faster than the block does.
_LONGEST_BLOCK = 500


class Code:
    """The text of one function's body, as it is written. Values are names without their types."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self.block = "entry"
        self._count = self._block_start = 0

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def let(self, text: str) -> str:
        name = f"%{self.name()}"
        self.do(f"{name} = {text}")
        return name

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block, self._block_start = name, len(self.lines)

    def end_long_block(self) -> None:
        """If this basic block is long, end it: by a branch that LLVM cannot know is never taken."""
        if len(self.lines) - self._block_start > _LONGEST_BLOCK:
            following = self.name()
            empty = self.let("icmp eq i64 %start, %stop")
            self.do(f"br i1 {empty}, label %done, label %{following}, !prof {_SELDOM}")
            self.label(following)

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @{function}({', '.join(t for t, _ in args)})")
        text = f"call {result} @{function}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    @contextmanager
    def loop(self, start: str | int, stop: str | int) -> Iterator[str | int]:
        """Repeat for an i64 from `start` to `stop`, which must be larger."""
        if (start, stop) == (0, 1):
            yield 0
            return
        before, head, end, index, following = self.block, *(self.name() for _ in range(4))
        self.do(f"br label %{head}")
        self.label(head)
        self.do(f"%{index} = phi i64 [{start}, %{before}], [%{following}, %{end}.latch]")
        yield f"%{index}"
        self.do(f"br label %{end}.latch")
        self.label(f"{end}.latch")
        self.do(f"%{following} = add nsw i64 %{index}, 1")
        self.do(
            f"br i1 {self.let(f'icmp slt i64 %{following}, {stop}')}, label %{head}, label %{end}"
        )
        self.label(end)

    @contextmanager
    def seldom(self, condition: str) -> Iterator[None]:
        taken, end = self.name(), self.name()
        self.do(f"br i1 {condition}, label %{taken}, label %{end}, !prof {_SELDOM}")
        self.label(taken)
        yield
        self.do(f"br label %{end}")
        self.label(end)

    def address(self, base: str, index: str | int, words: int = 1) -> str:
        if index == 0:
            return base
        return self.let(f"getelementptr inbounds [{words} x i32], ptr {base}, i64 {index}")

    def vector(self, kind: Kind) -> str:
        return f"<{self.lanes} x {SCALARS[kind]}>"

    def shuffle(self, vector: str, first: str, second: str, picks: Iterable[int]) -> str:
        mask = [f"i32 {pick}" for pick in picks]
        picked = f"<{len(mask)} x i32> <{', '.join(mask)}>"
        return self.let(f"shufflevector {vector} {first}, {vector} {second}, {picked}")

    def splat(self, kind: Kind, scalar: str) -> str:
        vector = self.vector(kind)
        first = self.let(f"insertelement {vector} poison, {SCALARS[kind]} {scalar}, i32 0")
        return self.shuffle(vector, first, "poison", [0] * self.lanes)

    def lane(self, kind: Kind, value: str, lane: int) -> str:
        return self.let(f"extractelement {self.vector(kind)} {value}, i32 {lane}")

    def from_lanes(self, kind: Kind, scalars: Iterable[str]) -> str:
        vector, result = self.vector(kind), "poison"
        for lane, scalar in enumerate(scalars):
            result = self.let(
                f"insertelement {vector} {result}, {SCALARS[kind]} {scalar}, i32 {lane}"
            )
        return result

    def any_lane(self, mask: str) -> str:
        name = f"llvm.vector.reduce.or.v{self.lanes}i1"
        return self.call("i1", name, (self.vector(BOOL), mask))

    def constant(self, node: Node) -> str:
        if node.kind.kind == "f":  # LLVM spells both widths by the bits of a double
            text = "0x" + struct.pack(">d", float(node.detail)).hex()
        else:
            text = str(int(node.detail))
        return f"splat ({SCALARS[node.kind]} {text})"

    def operation(self, node: Node, args: list[str]) -> str:
        """Emit a node that touches no memory, given the names of its arguments."""
        op, source = node.op, node.args[0].kind
        vector, given = self.vector(node.kind), self.vector(source)
        if op in _OPCODES:
            opcode = _OPCODES[op][0 if source.kind == "f" else 1 if source == INT else 2]
            return self.let(f"{opcode} {given} {args[0]}, {args[1]}")
        if op == "fma":
            for place, negated in zip((0, 2), node.detail, strict=True):
                args[place] = self.let(f"fneg {vector} {args[place]}") if negated else args[place]
        if op == "fma" or op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS.get(op, 'fmuladd')}.v{self.lanes}{_SUFFIXES[node.kind]}"
            return self.call(vector, name, *((vector, arg) for arg in args))
        if op in ("select", "branch"):
            return self.let(f"select {given} {args[0]}, {vector} {args[1]}, {vector} {args[2]}")
        if op == "neg":
            negate = "fneg {0} {1}" if source.kind == "f" else "sub {0} zeroinitializer, {1}"
            return self.let(negate.format(vector, args[0]))
        if op == "convert":
            return self.let(f"{_CONVERSIONS[source, node.kind]} {given} {args[0]} to {vector}")
        if op == "mulhi":
            return self._high_product(source, args)
        if op == "library":
            return self.from_lanes(
                FLOAT, (self._library(node.detail, args, n) for n in range(self.lanes))
            )
        assert op in ("bits", "hold"), op
        return self.let(f"bitcast {given} {args[0]} to {vector}")

    def _library(self, name: str, args: list[str], lane: int) -> str:
        return self.call("float", name, *(("float", self.lane(FLOAT, arg, lane)) for arg in args))

    def _high_product(self, kind: Kind, args: list[str]) -> str:
        narrow, wide = self.vector(kind), f"<{self.lanes} x i64>"
        extend = "sext" if kind == INT else "zext"
        left, right = (self.let(f"{extend} {narrow} {arg} to {wide}") for arg in args)
        high = self.let(f"lshr {wide} {self.let(f'mul {wide} {left}, {right}')}, splat (i64 32)")
        return self.let(f"trunc {wide} {high} to {narrow}")
