"""The range that an integer node is known to lie in. It proves most clamps of indices needless."""

import itertools
import operator
from typing import Any

import numpy as np

Range = tuple[int, int]

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def _given(mask: Any, holds: bool, node: Any) -> Range:
    """Return a node's range where `mask` holds, or where it does not."""
    low, high = node.range
    if mask.op != "lt" or node not in mask.args:
        return low, high
    left, right = mask.args
    if node is left:
        return (low, min(high, right.range[1] - 1)) if holds else (max(low, right.range[0]), high)
    return (max(low, left.range[0] + 1), high) if holds else (low, min(high, left.range[1]))


def _ends(op: str, args: Any, detail: Any) -> list[int]:
    """Return numbers whose least and greatest bound the result, or none if nothing is known."""
    if op == "constant":
        return [int(detail)]
    if op in _ARITHMETIC:
        return list(itertools.starmap(_ARITHMETIC[op], itertools.product(*(a.range for a in args))))
    if op == "shr" and args[1].known:
        return [end >> int(args[1].detail) for end in args[0].range]
    if op == "div" and args[1].known and args[1].detail > 0 and args[0].range[0] >= 0:
        return [end // int(args[1].detail) for end in args[0].range]
    if op == "select":
        return [*_given(args[0], True, args[1]), *_given(args[0], False, args[2])]
    return []


def range_of(op: str, kind: np.dtype[Any], args: Any, detail: Any) -> Range:
    """Return a new integer node's range. One that may wrap round has its type's whole range."""
    half = 1 << (8 * kind.itemsize - 1)
    least, most = (-half, half - 1) if kind.kind == "i" else (0, 2 * half - 1)
    ends = _ends(op, args, detail)
    if ends and least <= min(ends) and max(ends) <= most:
        return min(ends), max(ends)
    return least, most


def decided(op: str, left: Range, right: Range) -> bool | None:
    """Return what a comparison gives for all numbers in these ranges, or None if it varies."""
    below, above = left[1] < right[0], left[0] > right[1]
    always, never = {
        "lt": (below, left[0] >= right[1]),
        "le": (left[1] <= right[0], above),
        "eq": (False, below or above),
        "ne": (below or above, False),
    }[op]
    return always if always or never else None
