"""The rarer functions. Each is written once, in float64, and float32 rounds its answer."""

import math

from jaxgtd.engines.fused.graph import DOUBLE, LONG, Node, where
from jaxgtd.engines.fused.maths import coefficients, double
from jaxgtd.engines.fused.maths.series import (
    clip,
    exact_product,
    log1p,
    multiply_add,
    polynomial,
    seldom,
)

# A quotient below 2 to this power is a whole number once rounded down, with bits to spare.
_QUOTIENT_BITS = 50


def tan(x: Node) -> Node:
    return double.sin(x) / double.cos(x)


def atan2(y: Node, x: Node) -> Node:
    steep = abs(y) > abs(x)
    ratio = where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x))
    ratio = where(y.equals(0) & x.equals(0), 0, where(abs(y).equals(abs(x)), 1, ratio))
    wide = ratio > math.tan(math.pi / 8)
    small = where(wide, (ratio - 1) / (ratio + 1), ratio)
    series = polynomial(small * small, [(-1) ** n / (2 * n + 1) for n in range(1, 21)])
    angle = small + small * (small * small) * series
    angle = where(wide, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x.bits(LONG) < 0, math.pi - angle, angle).apply("copysign", y)


def atan(x: Node) -> Node:
    return atan2(x, x.like(1))


def asin(x: Node) -> Node:
    return atan2(x, ((1 - x) * (1 + x)).apply("sqrt"))


def acos(x: Node) -> Node:
    return atan2(((1 - x) * (1 + x)).apply("sqrt"), x)


def cosh(x: Node) -> Node:
    root = double.exp(abs(x) * 0.5)  # eˣ itself may overflow where half of it does not
    return (0.5 * root) * root + 0.5 / (root * root)


def sinh(x: Node) -> Node:
    grown = double.expm1(abs(x))
    return where(abs(x) > 20, cosh(x), 0.5 * (grown + grown / (grown + 1))).apply("copysign", x)


def asinh(x: Node) -> Node:
    near = log1p(double.log, abs(x) + x * x / (1 + (1 + x * x).apply("sqrt")))
    return where(abs(x) > 1e9, double.log(abs(x)) + math.log(2), near).apply("copysign", x)


def acosh(x: Node) -> Node:
    near = log1p(double.log, (x - 1) + ((x - 1) * (x + 1)).apply("sqrt"))
    return where(x > 1e9, double.log(x) + math.log(2), where(x < 1, math.nan, near))


def atanh(x: Node) -> Node:
    return (0.5 * log1p(double.log, 2 * abs(x) / (1 - abs(x)))).apply("copysign", x)


def cbrt(x: Node) -> Node:
    root = double.power(abs(x), x.like(1 / 3))
    # ⅓ is not a float, which a Newton step makes up for.
    better = root + (abs(x) / (root * root) - root) * (1 / 3)
    return where(better.equals(better), better, root).apply("copysign", x)


def _small_erf(x: Node) -> Node:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(14)]
    return x * polynomial(x * x, [2 / math.sqrt(math.pi) * term for term in terms])


def _large_erfc(x: Node) -> Node:
    x = clip(x, 0.5, 28)
    square, low = exact_product(x, x)
    scaled = polynomial((x - 4) / (x + 4), coefficients.ERFC)
    return double.exp(-square) * ((scaled - scaled * low) / (1 + 2 * x))


def erf(x: Node) -> Node:
    return where(abs(x) < 0.5, _small_erf(x), (1 - _large_erfc(abs(x))).apply("copysign", x))


def erfc(x: Node) -> Node:
    tail = _large_erfc(abs(x))
    return where(abs(x) < 0.5, 1 - _small_erf(x), where(x < 0, 2 - tail, tail))


def _less_multiples(size: Node, unit: Node) -> Node:
    rest = multiply_add(-(size / unit).apply("floor"), unit, size)
    return where(rest < 0, rest + unit, rest)


def _shortened(size: Node, unit: Node) -> Node:
    """Return `size` less a multiple of `unit`, by long division, so that few units are left."""
    for _ in range(2046 // (_QUOTIENT_BITS - 1)):
        excess = (size.bits(LONG) >> 52) - (unit.bits(LONG) >> 52) - _QUOTIENT_BITS
        larger = unit.bits(LONG) + (where(excess > 0, excess, 0) << 52)
        size = _less_multiples(size, larger.bits(DOUBLE))
    return size


def remainder(x: Node, y: Node) -> Node:
    """Return x − y·trunc(x/y), exactly."""
    size, unit = abs(x), abs(y)
    size = seldom(size > unit * 2.0**_QUOTIENT_BITS, size, _shortened, size, unit)
    return where(abs(x) < unit, x, _less_multiples(size, unit).apply("copysign", x))
