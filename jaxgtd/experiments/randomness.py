"""Where a traced function's randomness comes from. Noise that all seeds share makes rates wrong."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgtd.algorithms.protocols import Learner
from jaxgtd.kernels import Transition
from jaxgtd.typing import PyTree

OWN_NOISE = (
    "draws random numbers from a key of its own, which is the same in every seed, so rates and "
    "intervals would be wrong. Write it as a recursion: see jaxgtd.Recursion."
)


def _draws(equation: JaxprEqn) -> bool:
    inner = jaxprs_in_params(equation.params)
    return equation.primitive.name in ("random_bits", "threefry2x32") or any(map(draws, inner))


def draws(jaxpr: Jaxpr) -> bool:
    """Say whether it draws random numbers from any key."""
    return any(map(_draws, jaxpr.eqns))


def _reached(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """Return the variables that depend on any of `sources`."""
    reached = set(sources)
    for equation in jaxpr.eqns:
        if any(_among(equation.invars, reached)):
            reached.update(equation.outvars)
    return reached


def _among(variables: Iterable[Var | Literal], chosen: set[Var]) -> list[bool]:
    return [not isinstance(var, Literal) and var in chosen for var in variables]


def depending_on(jaxpr: Jaxpr, sources: Iterable[Var]) -> list[bool]:
    """Say for each of a jaxpr's results whether it may depend on any of these variables."""
    return _among(jaxpr.outvars, _reached(jaxpr, sources))


def shared_noise(init: Jaxpr, step: Any) -> str | None:
    """Return how a recursion's noise is the same in every seed, if it is.

    Both jaxprs take a key first, and `step` then takes the state that `init` returns.
    """
    key, *state = step.invars[: 1 + len(init.outvars)]
    differs = _among(init.outvars, _reached(init, init.invars[:1]))  # between seeds, leaf by leaf
    for _ in range(len(state) + 1):
        seeded = _reached(step, [key, *compress(state, differs)])
        differs = np.logical_or(differs, _among(step.outvars, seeded)).tolist()
    # A draw from a constant key is the same at every step too, so it is data and not noise.
    moving = _reached(step, state) - seeded
    for equation in filter(_draws, step.eqns):
        keys = [var for var in equation.invars if str(var.aval.dtype).startswith(("key", "uint32"))]
        if keys and all(_among(keys, moving)):
            return "draws from a key of its own making, and not from the one that it is given"
    ignored = not any(_among(step.outvars, _reached(step, [key])))
    drawn = (_draws(each) and any(_among(each.invars, seeded)) for each in step.eqns)
    if not any(differs) or (ignored and draws(step) and not any(drawn)):
        return "does not use its key"
    return None


def draws_own_noise(learner: Learner, features: int) -> bool:
    """Say whether a learner's update draws random numbers. Its key cannot differ by seed."""

    def step(state: PyTree, vector: Array, number: Array) -> PyTree:
        return learner.update(state, Transition(vector, number, number, vector, number), number)

    vector, number = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((features,), ()))
    try:
        state = jax.eval_shape(lambda weights: learner.init(weights), vector)
        return draws(jax.jit(step).trace(state, vector, number).lojax.jaxpr)
    except Exception:  # any fault in the learner is named when its real step is traced
        return False
