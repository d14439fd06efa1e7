"""Float32 functions as polynomials on nodes, good to a few units in the last place."""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxgtd.engines.fused.graph import DOUBLE, FLOAT, INT, Node, where

_LN2 = math.log(2)
_ROOT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
# Up to here a count of quarter turns has 13 bits, so its products with 11-bit pieces are exact.
_LARGEST_ANGLE = 8192.0


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the coefficients that interpolate at Chebyshev points: nearly the best fit."""
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(fitted.convert(kind=Polynomial).coef)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _less_multiple(x: Node, count: Node, unit: float, pieces: int) -> Node:
    """Return x − count·unit without cancellation, by short pieces of `unit` (Cody and Waite)."""
    for _ in range(pieces - 1):
        mantissa, exponent = math.frexp(unit)
        piece = math.ldexp(round(mantissa * 2**11), exponent - 11)
        x, unit = x - count * piece, unit - piece
    return x - count * unit


def _clip(x: Node, low: float, high: float) -> Node:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _two_to(whole: Node) -> Node:
    """Return 2ⁿ for a whole number n from −127, which gives 0, to 128, which gives infinity."""
    return ((whole + (2**23 + 127)).bits(INT) << 23).bits(FLOAT)


def _expm1_ratio(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def exp(x: Node) -> Node:
    x = _clip(x, -87.9, 89.0)
    whole = (x * (1 / _LN2)).apply("floor")
    rest = _less_multiple(x, whole, _LN2, 2)
    return _polynomial(rest, [1, *_fit(_expm1_ratio, 0, _LN2, 5)]) * _two_to(whole)


def exp2(x: Node) -> Node:
    """Return 2ˣ in float32. `x` may be a float64, for the sake of `power`."""
    x = _clip(x, -127, 128)
    whole = x.apply("floor")
    series = [1, *_fit(_expm1_ratio, 0, _LN2, 7 if x.kind == DOUBLE else 5)]
    return _polynomial((x - whole) * _LN2, series).to(FLOAT) * _two_to(whole.to(FLOAT))


def expm1(x: Node) -> Node:
    near = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return where(abs(x) < 0.5, near, exp(x) - 1)


def tanh(x: Node) -> Node:
    grown = expm1(2 * _clip(x, -10, 10))
    return grown / (grown + 2)


def logistic(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def _logarithm(x: Node, precise: bool) -> tuple[Node, Node]:
    """Return e and ln m, where x = 2ᵉ·m and m is within a factor √2 of 1."""
    kind = DOUBLE if precise else FLOAT
    exponent = (x.bits(INT) - _ROOT_HALF_BITS) >> 23
    mantissa = (x.bits(INT) - (exponent << 23)).bits(FLOAT).to(kind)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * n + 1) for n in range(8 if precise else 5)]
    return exponent.to(kind), ratio * _polynomial(ratio * ratio, series)


def _log_edges(x: Node, ordinary: Node) -> Node:
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), ordinary, edge.to(ordinary.kind))


def log(x: Node) -> Node:
    exponent, rest = _logarithm(x, precise=False)
    return _log_edges(x, exponent * _LN2 + rest)


def log1p(x: Node) -> Node:
    total = 1 + x
    lost = (x - (total - 1)) / total
    return log(total) + where((total > 0) & (total < math.inf), lost, 0)


def power(x: Node, y: Node) -> Node:
    """Return xʸ. The exponent y·log₂x is in float64, since its error is magnified."""
    exponent, rest = _logarithm(abs(x), precise=True)
    size = exp2(y.to(DOUBLE) * _log_edges(abs(x), rest * (1 / _LN2) + exponent))
    whole = y.apply("floor").equals(y)
    odd = whole & (y * 0.5).apply("floor").differs(y * 0.5)
    signed = where(odd, size.apply("copysign", x), size)
    signed = where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)
    one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return where(one, 1, signed)


def _wave(x: Node, quarters: int, name: str) -> Node:
    turns = (_clip(x, -_LARGEST_ANGLE, _LARGEST_ANGLE) * (2 / math.pi)).apply("roundeven")
    rest = _less_multiple(x, turns, math.pi / 2, 4)
    square = rest * rest
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    sine, cosine = rest * _polynomial(square, series[1::2]), _polynomial(square, series[::2])
    # Adding 1.5·2²³ leaves the count, modulo 4, in the lowest bits.
    quadrant = (turns + (1.5 * 2**23 + quarters)).bits(INT)
    size = where((quadrant & 1).equals(0), sine, cosine)
    near = (size.bits(INT) ^ ((quadrant & 2) << 30)).bits(FLOAT)
    far = library(name, x)
    return where(abs(x) > _LARGEST_ANGLE, far, near, branch=(far.index, far.index + 1))


def sin(x: Node) -> Node:
    return _wave(x, 0, "sin")


def cos(x: Node) -> Node:
    return _wave(x, 1, "cos")


def _erf_inv_ratio(depth: float) -> float:
    """Return erf⁻¹(x)/x where −ln(1 − x²) is `depth`, in which it is smooth (Giles, 2011)."""
    x = math.sqrt(-math.expm1(-depth))
    return -NormalDist().inv_cdf((1 - x) / 2) / (x * math.sqrt(2))


def _erf_inv_centre(shifted: float) -> float:
    return _erf_inv_ratio(shifted + 2.5)


def _erf_inv_tail(shifted: float) -> float:
    return _erf_inv_ratio((shifted + 3) ** 2)


def erf_inv(x: Node) -> Node:
    depth = -log((1 - x) * (1 + x))
    centre = _polynomial(depth - 2.5, _fit(_erf_inv_centre, -2.5, 2.5, 9))
    tail = _polynomial(depth.apply("sqrt") - 3, _fit(_erf_inv_tail, 5**0.5 - 3, 1.05, 10))
    return x * where(abs(x).equals(1), math.inf, where(depth < 5, centre, tail))


def library(name: str, *args: Node) -> Node:
    """Call the C library once for each lane: slow, and kept for functions that are rare."""
    return args[0].graph.node("library", FLOAT, args, f"{name}f")
