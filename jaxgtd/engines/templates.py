"""A trace as a function whose constants are arguments.

A user's metric is traced once for each exact solution, and holds that solution's numbers. With the
numbers taken out, the traces are equal, and one compiled program serves them all.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import Partial

from jaxgtd.engines import tracing
from jaxgtd.engines.digests import Opaque, form_digest


def _literals(jaxpr: Jaxpr) -> list[Literal]:
    """Return the numbers that are written in a jaxpr, in the order in which they are used."""
    operands = [var for equation in jaxpr.eqns for var in equation.invars]
    return [var for var in (*operands, *jaxpr.outvars) if isinstance(var, Literal)]


@dataclass(frozen=True)
class _Template:
    form: Hashable
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, numbers: list[Array], *args: Array) -> list[Array]:
        given = iter(numbers)
        values = {var: next(given) for var, _ in tracing.constants(self.jaxpr)}
        values.update(zip(self.jaxpr.invars, args, strict=True))

        def read(variables: Sequence[Var | Literal]) -> list[Array]:
            return [next(given) if isinstance(var, Literal) else values[var] for var in variables]

        for equation in self.jaxpr.eqns:
            results = tracing.applied(equation, *read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(self.jaxpr.outvars)


def with_numbers_apart(jaxpr: Jaxpr) -> Partial:
    """Return a function from the jaxpr's inputs to a list of its outputs.

    It is a pytree, whose leaves are the constants. Traces that differ in nothing else have the same
    structure.
    """
    form: Hashable = object()  # unlike any other, where the trace does not show all that it does
    if not jaxpr.effects:
        with suppress(Opaque):
            form = form_digest(jaxpr)
    pairs: list[tuple[Any, Any]] = [*tracing.constants(jaxpr)]
    pairs += [(var, var.val) for var in _literals(jaxpr)]
    numbers = [x if isinstance(x, Array) else np.array(x, var.aval.dtype) for var, x in pairs]
    return Partial(_Template(form, jaxpr), numbers)
