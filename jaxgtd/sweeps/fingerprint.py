"""Text that changes when a value does, be it data or a user's code with all that it reads."""

import argparse
import dataclasses
import dis
import functools
import hashlib
import importlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
from scipy import sparse

# Code from these counts by its name alone, so that upgrading one does not orphan a folder.
_LIBRARIES = {"jaxgtd", "jax", "jaxlib", "numpy", "scipy", "optax", "chex", "xarray", "pandas"}
_INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib")))
_PLAIN_TYPES = (str, int, bool, tuple, type(None))
_LONGEST = 120


def _package(thing: Any) -> str:
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return (module or "").split(".")[0]


def _file(package: str) -> str:
    module = sys.modules.get(package)
    return getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")


def _is_library(package: str) -> bool:
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_users(thing: Any) -> bool:
    """Whether a module, class or function is read part by part: it is not from an installation."""
    package = _package(thing)
    # A Dask worker's __main__ is installed, but what claims to come from it is the client's script.
    installed = package != "__main__" and _file(package).startswith(_INSTALLED)
    return not (installed or _is_library(package))


@functools.cache
def _sources(package: str) -> str:
    """Return a hash of an installed package's code. It may well be the user's own."""
    if _is_library(package):
        return ""
    folders = getattr(sys.modules[package], "__path__", ())
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return _digest(b"".join(file.read_bytes() for file in files or [Path(_file(package))]))


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yield what a function and those inside it do. Comments and docstrings leave no mark."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction.opname, instruction.argval


def _imported(function: types.FunctionType, steps: list[tuple[str, Any]]) -> Iterator[Any]:
    """Yield the modules that a function imports in its body."""
    for at, (operation, name) in enumerate(steps):
        if operation == "IMPORT_NAME":
            level = steps[at - 2][1]  # the dots of a relative import
            if level or not _is_library(name.split(".")[0]):
                with suppress(ImportError):  # it may be in a branch that never runs
                    home = function.__globals__.get("__package__")
                    yield importlib.import_module("." * level + name, home)


def _function_parts(function: types.FunctionType) -> list[Any]:
    closed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            closed.append(cell.cell_contents)
    if not _is_users(function):
        made = "<locals>" in function.__qualname__
        return [function.__qualname__, _sources(_package(function)), closed if made else None]
    steps, scope = list(_instructions(function.__code__)), function.__globals__
    loaded = [name for operation, name in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")]
    used = [scope[name] for name in dict.fromkeys(loaded) if name in scope]
    used += _imported(function, steps)
    # `package.helpers.rate` uses "helpers" from one of the user's modules, and "rate" from another.
    words = list(dict.fromkeys(word for _, word in steps if isinstance(word, str)))
    opened = set()
    for module in (reached := [*used, *closed]):
        if inspect.ismodule(module) and _is_users(module) and module not in opened:
            opened.add(module)
            reached += [vars(module)[word] for word in words if word in vars(module)]
    return [steps, function.__defaults__, function.__kwdefaults__, reached]


def _class_parts(kind: type) -> list[Any]:
    if not _is_users(kind):
        return [kind.__name__, _sources(_package(kind))]
    hidden = ("__", "_abc")
    own = ("__call__", "__post_init__", "__getitem__", "__getattr__")
    members = {k: v for k, v in vars(kind).items() if k in own or not k.startswith(hidden)}
    defaults = {k: v.default for k, v in getattr(kind, "__dataclass_fields__", {}).items()}
    return [kind.__name__, members, defaults, kind.__bases__]


def _parts(value: Any) -> list[Any]:
    """Return what decides the behaviour of a function, a class or another object."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return _function_parts(value)
    if inspect.isclass(value):
        return _class_parts(value)
    if inspect.ismodule(value):
        return [value.__name__, "" if _is_users(value) else _sources(_package(value))]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value):
        return [type(value), dict(changed_fields(value))]
    if isinstance(value, complex | range | slice | Decimal | PurePath | np.dtype):
        return [repr(value)]
    holds_settings = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    if _is_library(_package(type(value))) and not holds_settings:
        return [type(value), getattr(value, "__name__", None)]
    return [type(value), getattr(value, "__dict__", None)]


def changed_fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a dataclass's fields, but for those at their defaults.

    So a release may add a setting without orphaning a folder.
    """
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        plain = isinstance(item, str | Real | None) and isinstance(field.default, str | Real | None)
        if not (plain and item == field.default) and field.compare:
            yield field.name, item


def _digest(data: bytes) -> str:
    return "#" + hashlib.sha256(data).hexdigest()[:16]


def _array_digest(value: Any) -> str:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    array = array.astype(np.float64) if array.dtype.kind in "biuf" else array.astype(str)
    return _digest(str(array.shape).encode() + array.tobytes())


def fingerprint(value: Any, inside: tuple[int, ...] = ()) -> str:
    """Return text that changes when `value` does: plain values as they are, and others hashed."""
    if isinstance(value, str | bool | bytes | None):
        return str(value)
    if isinstance(value, Real):
        whole = isinstance(value, Integral) or float(value).is_integer()
        return repr(int(value) if whole else float(value))  # type: ignore[call-overload]
    if id(value) in inside:
        return "..."
    inside = (*inside, id(value))
    if sparse.issparse(value):
        entries = value.tocoo()
        return fingerprint((value.shape, *entries.coords, entries.data), inside)
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        text = ", ".join(sorted(fingerprint(item, inside) for item in items))
    elif isinstance(value, list | tuple):
        text = ", ".join(fingerprint(item, inside) for item in value)
    elif inspect.isclass(value) and _is_library(_package(value)):
        return value.__name__
    elif hasattr(type(value), "__array__"):
        return _array_digest(value)
    else:
        return _digest(fingerprint(_parts(value), inside).encode())
    return f"[{text}]" if len(text) <= _LONGEST else _digest(text.encode())


def holds_foreign_code(structure: Any) -> bool:
    """Whether nested tuples hold anything but plain values and jaxgtd's own code."""
    if isinstance(structure, tuple):
        return any(map(holds_foreign_code, structure))
    plain = isinstance(structure, str | int | float | jax.tree_util.PyTreeDef | None)
    return not plain and _package(structure) != "jaxgtd" and structure not in _PLAIN_TYPES
