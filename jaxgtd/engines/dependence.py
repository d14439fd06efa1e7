"""How a function's results depend on its arguments, read from its trace and so true everywhere."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgtd.engines import tracing
from jaxgtd.kernels.policies import ROUNDING
from jaxgtd.typing import PyTree

ZERO = -math.inf  # the degree of a value that is known to be 0
# These are linear in their float operands. An index that varies has an infinite degree already.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "stop_gradient", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "slice"),
    *("concatenate", "stack", "unstack", "split", "dynamic_slice", "dynamic_update_slice"),
    *("gather", "scatter", "scatter-add", "convert_element_type"),
}


def _degree_of(value: object) -> float:
    return ZERO if isinstance(value, np.ndarray | float | int) and not np.any(value) else 0


def _is_float(var: Var) -> bool:
    return isinstance(var.aval, ShapedArray) and jnp.issubdtype(var.aval.dtype, jnp.floating)


def _results(equation: JaxprEqn, given: list[float]) -> list[float]:
    name, params = equation.primitive.name, equation.params
    highest = max(given, default=0)
    if name in tracing.CALLS:
        return degrees(params[tracing.CALLS[name]], given)
    if name == "cond" and given[0] <= 0:
        each = (degrees(branch, given[1:]) for branch in params["branches"])
        return [max(column) for column in zip(*each, strict=True)]
    if name in ("mul", "dot_general"):
        degree = ZERO if ZERO in given else sum(given)
    elif name == "div" and given[1] == 0:
        degree = given[0]
    elif name in ("square", "integer_pow") and params.get("y", 2) > 0:
        degree = highest * params.get("y", 2)
    elif name in _LINEAR:
        degree = highest
    else:
        degree = math.inf if highest > 0 else 0
    rounded = math.inf if degree > 0 else degree
    return [degree if _is_float(var) else rounded for var in equation.outvars]


def degrees(jaxpr: Jaxpr, given: Sequence[float]) -> list[float]:
    """Return the degree of each result as a polynomial, given that of each argument.

    A degree of 0 or less means that it does not vary. Infinity stands for any other dependence.
    """
    known = {var: _degree_of(value) for var, value in tracing.constants(jaxpr)}
    known.update(zip(jaxpr.invars, given, strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[float]:
        return [_degree_of(x.val) if isinstance(x, Literal) else known[x] for x in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def degree_in(jaxpr: Jaxpr, chosen: Sequence[bool]) -> float:
    """Return the highest degree of any result in the chosen arguments, which are the first."""
    given = [*map(float, chosen), *[0.0] * (len(jaxpr.invars) - len(chosen))]
    return max([0, *degrees(jaxpr, given)])


def _evaluated(jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
    values = dict([*tracing.constants(jaxpr), *zip(jaxpr.invars, args, strict=True)])

    def read(variables: Sequence[Var | Literal]) -> list[Array]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, read(equation.invars)
        if name in tracing.CALLS:
            results = _evaluated(equation.params[tracing.CALLS[name]], results)
        elif name != "stop_gradient" or ROUNDING in str(equation.source_info.name_stack):
            with jax.named_scope(ROUNDING if name == "stop_gradient" else name):
                results = tracing.applied(equation, *results)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def with_true_derivatives(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return the same function, without the `stop_gradient` and custom rules that mislead autodiff.

    Those inside a loop or a branch remain, so check a derivative against differences.
    """

    def plain(*args: PyTree) -> PyTree:
        traced = jax.jit(function).trace(*args).lojax
        results = _evaluated(traced.jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return plain
