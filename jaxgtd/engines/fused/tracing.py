"""Getting a jaxpr from JAX. Every difference between JAX's versions is in this file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxgtd.engines.program import PyTree

# Primitives that only call another jaxpr, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Traced(NamedTuple):
    jaxpr: Any
    results: PyTree  # of shapes and types


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    # `lojax` has the same primitives on every version, where `make_jaxpr` does not.
    lowered = jax.jit(function).trace(*args).lojax
    return Traced(lowered.jaxpr, lowered.out_info)


def constants(jaxpr: Any) -> list[tuple[Any, Any]]:
    """Return the variables that a jaxpr closes over, each with its value."""
    variables = getattr(jaxpr, "jaxpr", jaxpr).constvars
    return list(zip(variables, getattr(jaxpr, "consts", ()), strict=True))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constant, and how many are carried."""
    if "ft_in" in params:
        fixed, carried, _ = params["ft_in"].unpack()
        return len(fixed), len(carried)
    return params["num_consts"], params["num_carry"]
