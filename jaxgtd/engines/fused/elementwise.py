"""Rules for primitives that act on each element alone, with XLA's answers at the edges."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from jax import lax

from jaxgtd.engines.fused import maths
from jaxgtd.engines.fused.graph import BOOL, FLOAT, INT, WORD, Kind, Node, where


def _extreme(a: Node, b: Node, larger: bool) -> Node:
    if a.kind == BOOL:
        return a | b if larger else a & b
    if b.known:
        a, b = b, a
    # A comparison with NaN is false, which picks b. So only a NaN in `a` needs a second look.
    best = where(a > b if larger else a < b, a, b)
    return where(a.differs(a), a, best) if a.kind == FLOAT else best


maximum = functools.partial(_extreme, larger=True)
minimum = functools.partial(_extreme, larger=False)


def add(a: Node, b: Node) -> Node:
    return a | b if a.kind == BOOL else a + b


def multiply(a: Node, b: Node) -> Node:
    return a & b if a.kind == BOOL else a * b


def _safe_divisor(a: Node, b: Node) -> Node:
    """Return `b`, or 1 where the processor would trap."""
    traps = b.equals(0)
    if a.kind == INT:
        traps = traps | (a.equals(-(2**31)) & b.equals(-1))
    return where(traps, 1, b)


def _divide(a: Node, b: Node) -> Node:
    return a / b if a.kind == FLOAT else where(b.equals(0), ~a.like(0), a / _safe_divisor(a, b))


def _remainder(a: Node, b: Node) -> Node:
    if a.kind == FLOAT:
        return maths.library("fmod", a, b)
    return where(b.equals(0), a, a.apply("rem", _safe_divisor(a, b)))


def _shift(op: str, a: Node, count: Node) -> Node:
    count = count.bits(WORD)
    return where(count < 32, a.bits(WORD).apply(op, count & 31), 0).bits(a.kind)


def _shift_arithmetic(a: Node, count: Node) -> Node:
    return (a.bits(INT) >> minimum(count.bits(WORD), count.bits(WORD).like(31)).bits(INT)).bits(
        a.kind
    )


def convert(x: Node, kind: Kind) -> Node:
    if kind == x.kind:
        return x
    if kind == BOOL:
        return x.differs(0)
    if x.kind == BOOL:
        return where(x, x.graph.constant(1, kind), 0)
    if x.kind != FLOAT:
        return x.to(kind)
    # XLA saturates, and takes NaN to 0.
    limits = np.iinfo(kind)
    inside = where(x < limits.max + 1.0, x.to(kind), limits.max)
    return where(x > limits.min, inside, where(x.differs(x), 0, inside.like(limits.min)))


def _integer_power(x: Node, y: int) -> Node:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else x.like(1)
    half = _integer_power(x * x, y // 2)
    return half * x if y % 2 else half


def _power(x: Node, y: Node) -> Node:
    if y.known and y.detail in (-1, 0, 1, 2):
        return _integer_power(x, int(y.detail))
    return maths.power(x, y.to(FLOAT))


def _sign(x: Node) -> Node:
    return where(x > 0, 1, x if x.kind == WORD else where(x < 0, -1, x))


def _round(x: Node, rounding_method: lax.RoundingMethod) -> Node:
    return x.apply("round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "roundeven")


def _ranked(x: Node) -> Node:
    """Return an integer that sorts as `x` does in the total order, with −0 below 0 and NaN last."""
    if x.kind != FLOAT:
        return x
    return x.bits(INT) ^ ((x.bits(INT) >> 31) & (2**31 - 1))


def _plain(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *args, **_: function(*args)


_LIBRARY = ("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh")
_PLAIN: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("sub", "neg", "xor", "lt", "le", "gt", "ge")},
    **{name: functools.partial(maths.library, name) for name in (*_LIBRARY, "erf", "erfc", "cbrt")},
    **{name: operator.methodcaller("apply", name) for name in ("sqrt", "floor", "ceil")},
    **{name: getattr(maths, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "erf_inv")},
    **{name: getattr(maths, name) for name in ("sin", "cos", "tanh", "logistic")},
    "nextafter": functools.partial(maths.library, "nextafter"),
    "add": add,
    "add_any": add,
    "mul": multiply,
    "mulhi": lambda a, b: a.apply("mulhi", b),
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "abs": lambda x: abs(x) if x.kind == FLOAT else where(x < 0, -x, x),
    "sign": _sign,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "is_finite": lambda x: abs(x) < math.inf,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Node.equals,
    "ne": Node.differs,
    "eq_to": lambda a, b: _ranked(a).equals(_ranked(b)),
    "lt_to": lambda a, b: _ranked(a) < _ranked(b),
    "le_to": lambda a, b: _ranked(a) <= _ranked(b),
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "shr"),
    "shift_right_arithmetic": _shift_arithmetic,
}

# Each takes one element of each operand, and the primitive's parameters.
RULES: dict[str, Callable[..., Node]] = {
    **{name: _plain(function) for name, function in _PLAIN.items()},
    "convert_element_type": lambda x, new_dtype, **_: convert(x, np.dtype(new_dtype)),
    "bitcast_convert_type": lambda x, new_dtype: x.bits(np.dtype(new_dtype)),
    "integer_pow": _integer_power,
    "round": _round,
}
