"""Nested tables of settings. Their keys are put in one spelling here, as they come in."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, TypeGuard

from jaxgtd.errors import InputError
from jaxgtd.problems.gym_tables import is_table
from jaxgtd.values import Key, as_typed, shown

Table = dict[str, Any]

# The keys under these are the user's own labels or data.
_VERBATIM = {"metrics", "samples", "options", "boundaries_and_scales"}


def is_section(value: object) -> TypeGuard[Table]:
    """Say whether it is a table of settings. A Gymnasium table and a chex dataclass are not."""
    is_object = dataclasses.is_dataclass(value)
    return isinstance(value, Mapping) and not is_object and not is_table(value)


def nested(table: Mapping[Any, object]) -> Table:
    """Return a copy in which {"A.b": 1} has become {"a": {"b": 1}}."""
    result: Table = {}
    for key, value in table.items():
        *outer, last = map(Key, str(key).split("."))
        if last == "cases" and isinstance(value, Mapping):
            value = {str(k): nested(v) if is_section(v) else v for k, v in value.items()}
        elif is_section(value) and last not in _VERBATIM:
            value = nested(value)
        words: list[str] = [*outer, last]
        for at, word in enumerate(outer):
            if word == "cases" or word in _VERBATIM:
                words[at + 1] = as_typed(words[at + 1])
        _insert(result, wrapped(tuple(words), value))
    return result


def _insert(table: Table, changes: Table) -> None:
    for key, value in changes.items():
        if key not in table:
            table[key] = value
        elif isinstance(value, dict) and isinstance(table[key], dict):
            table[key] = dict(table[key])
            _insert(table[key], value)
        else:
            raise InputError(f"{shown(key)} is given twice. Keep one.")


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """Return `base` with `changes` laid over it, table by table."""
    result = dict(base)
    for key, value in changes.items():
        if is_section(value) and key in result:
            # policy = "mine.py:Mine" may have its settings given elsewhere.
            old = result[key] if is_section(result[key]) else {"name": result[key]}
            value = merged(old, value)
        result[key] = value
    return result


def wrapped(path: tuple[str, ...], value: object) -> Table:
    """Return {"a": {"b": value}} for the path ("a", "b")."""
    return {path[0]: wrapped(path[1:], value) if path[1:] else value}


def holds(table: object, path: tuple[str, ...]) -> bool:
    if not path:
        return True
    return isinstance(table, Mapping) and path[0] in table and holds(table[path[0]], path[1:])


def frozen(value: object) -> Hashable:
    """Return a key that is equal for equal settings. Arrays and objects count by identity."""
    if is_section(value):
        return tuple((key, frozen(item)) for key, item in value.items())
    return (type(value).__name__, value) if isinstance(value, str | int | float) else id(value)
