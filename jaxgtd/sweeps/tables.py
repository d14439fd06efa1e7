"""Nested tables of settings, whose keys may be dotted and in any letter case."""

from collections.abc import Hashable, Mapping
from typing import Any

from jaxgtd.errors import InputError
from jaxgtd.values import canonical, shown

Table = dict[str, Any]

# The keys under these are the user's own labels or data.
_VERBATIM = {"metrics", "samples", "options", "boundaries_and_scales"}


def nested(table: Mapping[Any, Any], labelled: bool = False) -> Table:
    """Return a copy in which {"a.b": 1} has become {"a": {"b": 1}}."""
    result: Table = {}
    for key, value in table.items():
        words = [str(key)] if labelled else str(key).split(".")
        if isinstance(value, Mapping) and canonical(words[-1]) not in _VERBATIM:
            value = nested(value, not labelled and canonical(key) == "cases")
        _insert(result, words, value, labelled)
    return result


def _insert(table: Table, words: list[str], value: Any, labelled: bool) -> None:
    for word in reversed(words[1:]):
        value = {word: value}
    key = words[0] if labelled else spelling(table, words[0])
    if key not in table:
        table[key] = value
    elif isinstance(value, dict) and isinstance(table[key], dict):
        for inner, item in value.items():
            _insert(table[key], [inner], item, canonical(key) == "cases")
    else:
        raise InputError(f"{shown(key)} is given twice. Keep one.")


def spelling(table: Mapping[str, Any], key: str) -> str:
    """Return `key` as `table` spells it."""
    return next((known for known in table if canonical(known) == canonical(key)), key)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """Return `base` with `changes` laid over it, table by table."""
    result = dict(base)
    for key, value in changes.items():
        key = spelling(result, key)
        old = result.get(key)
        if isinstance(value, Mapping) and key in result and not isinstance(old, Mapping):
            old = {"name": old}  # policy = "mine.py:Mine", with its settings given elsewhere
        both = isinstance(value, Mapping) and isinstance(old, Mapping)
        result[key] = merged(old or {}, value) if both else value
    return result


def wrapped(path: tuple[str, ...], value: Any) -> Table:
    """Return {"a": {"b": value}} for the path ("a", "b")."""
    return {path[0]: wrapped(path[1:], value) if path[1:] else value}


def holds(table: Any, path: tuple[str, ...]) -> bool:
    if not path:
        return True
    key = spelling(table, path[0]) if isinstance(table, Mapping) else None
    return key is not None and key in table and holds(table[key], path[1:])


def frozen(value: Any) -> Hashable:
    """Return a key that is equal for equal settings. Arrays and objects count by identity."""
    if isinstance(value, Mapping):
        return tuple((key, frozen(item)) for key, item in value.items())
    return (type(value).__name__, value) if isinstance(value, str | int | float) else id(value)
