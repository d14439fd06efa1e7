"""Arrays that come with labels, from pandas or xarray, put in one order of states and actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgtd.errors import InputError
from jaxgtd.values import canonical

# The keys whose axes are states and actions, but for the last axis of the features.
_LABELLED = (
    *("transitions", "rewards", "features", "action_features"),
    *("behaviour", "target", "initial", "allowed"),
)


def aligned(keys: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """Return a problem's keys with each labelled array as a plain one.

    The first axis that has a set of labels fixes their order. Labels 0, 1, ... are the states' or
    actions' own numbers.
    """
    orders: list[list[str]] = []
    return {**keys, **{name: _plain(name, keys[name], orders, notes) for name in _LABELLED}}


def _labels(value: Any) -> list[Any]:
    """Return the labels along each axis, or nothing for an array that has none."""
    if hasattr(value, "get_index"):
        return [value.get_index(dim) for dim in value.dims]
    return getattr(value, "axes", [])


def _plain(name: str, value: Any, orders: list[list[str]], notes: list[str]) -> Any:
    if isinstance(value, list | tuple) and value and _labels(value[0]):
        return [_plain(name, matrix, orders, notes) for matrix in value]
    if not (axes := _labels(value)):
        return value
    array = np.asarray(value)
    for axis, given in enumerate(axes[:-1] if name.endswith("features") else axes):
        labels = list(map(canonical, given))
        is_square = name == "transitions" and len(axes) == 2
        order = _order(name, labels, orders, is_square or len(axes) == 1, notes)
        if order != labels:
            notes.append(f"{name} was put in the order {_listed(order)}, going by its labels.")
            position = {label: index for index, label in enumerate(labels)}
            array = array.take([position[label] for label in order], axis)
    return array


def _order(
    name: str, labels: list[str], orders: list[list[str]], of_states: bool, notes: list[str]
) -> list[str]:
    """Return the order that these labels have in the problem. A new one joins `orders`."""
    numbers, own = list(map(str, range(len(labels)))), set(labels)
    if len(own) < len(labels):
        raise InputError(f"{name} has a label twice among {_listed(labels)}.")
    if own == set(numbers):
        return numbers
    for known in orders:
        if own == set(known):
            return known
    for known in orders:
        if of_states and own & set(known):
            raise InputError(
                f"{name} is labelled {_listed(labels)}, but the states are {_listed(known)}. "
                "Give each state one label, in every array."
            )
    if of_states and orders:
        notes.append(
            f"{name} is labelled {_listed(labels)}, and the states {_listed(orders[0])}. They "
            "were matched by position."
        )
    orders.append(labels)
    return labels


def _listed(labels: list[str]) -> str:
    return f"({', '.join(labels[:6])}{', ...' if len(labels) > 6 else ''})"
