"""A hash of all that a trace computes. It tells when the user's code has really changed."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jaxgtd.engines import tracing
from jaxgtd.kernels.parameters import is_key


def digest(data: bytes) -> str:
    return "#" + hashlib.sha256(data).hexdigest()[:16]


class Opaque(Exception):
    """The trace calls back into Python, so it does not show all that is computed."""


def _constant(value: Any, coarse: bool) -> str:
    if is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    is_doubles = array.ndim and array.dtype == np.float64
    if coarse and is_doubles and np.isfinite(array).all() and array.any():
        largest = np.abs(array).max()
        return f"{largest:.7g}" + digest((np.round(array / largest, 8) + 0).tobytes())
    return f"{array.dtype}{array.shape}{digest(array.tobytes())}"


def _parameter(value: Any, coarse: bool) -> str:
    if hasattr(value, "eqns"):
        return trace_digest(value, coarse)
    if type(value).__name__ == "PRNGImpl":
        return str(value.name)
    if isinstance(value, list | tuple):
        return str([_parameter(item, coarse) for item in value])
    if re.search(r" at 0x|<function", text := str(value)):
        raise Opaque
    return text


def _lines(jaxpr: Jaxpr, coarse: bool, with_values: bool = True) -> Iterator[str]:
    """Yield each operation, with its operands by number. No name of the user's is among them."""
    numbers = {var: str(number) for number, var in enumerate(jaxpr.invars)}
    for var, value in tracing.constants(jaxpr):
        numbers[var] = _constant(value, coarse) if with_values else f"{len(numbers)}{var.aval}"

    def literal(var: Literal) -> str:
        return _constant(var.val, coarse) if with_values else str(var.aval)

    def operands(variables: Sequence[Var | Literal]) -> list[str]:
        return [literal(var) if isinstance(var, Literal) else numbers[var] for var in variables]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name.startswith("debug_"):
            continue
        if "callback" in name or name == "ffi_call":
            raise Opaque
        kept = [tracing.CALLS[name]] if name in tracing.CALLS else sorted(params)
        settings = [_parameter(params[key], coarse) for key in kept]
        if name.startswith("random_") and not jax.threefry_partitionable.value:
            settings.append("the earlier stream of bits")
        results = [str(var.aval) for var in equation.outvars]
        yield f"{name}{operands(equation.invars)}{settings}{results}"
        for var in equation.outvars:
            numbers[var] = str(len(numbers))
    yield str(operands(jaxpr.outvars))


def trace_digest(jaxpr: Jaxpr, coarse: bool = False) -> str:
    """Return a hash of every operation and constant in a jaxpr, or raise `Opaque`.

    With `coarse`, float64 arrays count to eight digits: an exact solution's last bits differ
    between machines.
    """
    return digest("\n".join(_lines(jaxpr, coarse)).encode())


def form_digest(jaxpr: Jaxpr) -> str:
    """Return a hash like `trace_digest`'s, which leaves out the values of the jaxpr's constants.

    The constants of a jaxpr inside it still count.
    """
    return digest("\n".join(_lines(jaxpr, coarse=False, with_values=False)).encode())
