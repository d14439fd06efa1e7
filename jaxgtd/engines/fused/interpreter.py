"""Walks a jaxpr, and turns it into nodes of a graph."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgtd.engines import tracing
from jaxgtd.engines.fused import elementwise, indexing, keys, structural
from jaxgtd.engines.fused.graph import (
    BOOL,
    INT,
    KINDS,
    MOST_NODES,
    Graph,
    Kind,
    Node,
    Unsupported,
    too_large,
    where,
)
from jaxgtd.engines.fused.views import (
    Memory,
    Value,
    View,
    append_memory,
    boxed,
    dense,
    each,
    merged,
)

_RULES = {**structural.RULES, **keys.RULES}
_MAKERS = {**structural.MAKERS, **indexing.MAKERS}
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name", "device_put")
_COPYING = ("pad", "tile", "concatenate", "stack", "gather", "random_split", "random_bits")
# A branch with fewer nodes than this costs less than the test for skipping it.
_WORTH_SKIPPING = 24


def kind_of(dtype: np.dtype) -> Kind:
    if dtype not in KINDS and str(dtype) != "key<fry>":
        raise Unsupported(f"uses {dtype}")
    return dtype


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations that a result depends on, or that have an effect."""
    live = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(var for var in equation.invars if not isinstance(var, Literal))
            kept.append(equation)
    return kept[::-1]


def _either(
    mask: Node, chosen: Value, other: Value, branch: tuple[int, int] | None = None
) -> Value:
    if mask.known or chosen is other:
        return chosen if chosen is other or mask.detail else other
    if (view := merged(mask, chosen, other)) is not None:
        return view
    return each(functools.partial(where, mask, branch=branch), dense(chosen), dense(other))


def _select(which: Value, *cases: Value) -> Value:
    def reached(node: Node, number: int) -> Node:
        return node if node.kind == BOOL else node >= number

    which, result = dense(which), cases[0]
    for number, case in enumerate(cases[1:], 1):
        if which.size and not any(which.strides):  # one choice for all, so a pool may stay a view
            result = _either(reached(which.flat[0], number), case, result)
        else:
            masks = each(reached, which, number)
            result = each(where, masks, dense(case), dense(result))
    return result


def _is_mask(x: Value, shape: tuple[int, ...]) -> bool:
    """Say whether XLA makes a product with `x` a choice: it holds truth values, none repeated."""
    if isinstance(x, View) or x.shape != shape:
        return False
    return all(map(elementwise.is_converted_mask, x.flat)) and len(set(x.flat)) == x.size


class Interpreter:
    """Adds jaxprs to a graph. `constants` collects the arrays that they close over."""

    def __init__(self, graph: Graph, constants: list[Memory]) -> None:
        self.graph, self._constants = graph, constants
        self._closed_over: dict[int, tuple[object, Value]] = {}
        self._turns = 0

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        values = {var: self._constant(value, var.aval) for var, value in tracing.constants(jaxpr)}
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(var: Var | Literal) -> Value:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

        for equation in _needed(jaxpr):
            results = self._apply(equation, [read(var) for var in equation.invars])
            results = results if isinstance(results, list) else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Value:
        if kind_of(aval.dtype) not in KINDS:
            words = jax.random.key_data(value)
            return keys.wrap(self._constant(words, words))
        if not aval.shape:
            return boxed(self.graph.constant(np.asarray(value).astype(aval.dtype), aval.dtype))
        if id(value) not in self._closed_over:
            flat = np.array(value, aval.dtype).ravel()  # a copy, since the user's may change
            memory = append_memory(self._constants, "constants", aval.shape, aval.dtype, flat)
            # Holding the value keeps its id from being used again.
            self._closed_over[id(value)] = value, View.of(self.graph, memory)
        return self._closed_over[id(value)][1]

    def _apply(self, equation: Any, args: list[Value]) -> Any:
        name, params = equation.primitive.name, equation.params
        kinds = [kind_of(var.aval.dtype) for var in equation.outvars]
        if name in _COPYING and math.prod(equation.outvars[0].aval.shape) > MOST_NODES:
            raise too_large()
        if name in tracing.CALLS:
            return self.run(params[tracing.CALLS[name]], args)
        if name in _IDENTITIES:
            return args
        if name == "convert_element_type" and kinds[0] == equation.invars[0].aval.dtype:
            return args[0]
        if name == "bitcast_convert_type" and args[0].shape != equation.outvars[0].aval.shape:
            raise Unsupported("casts bits between types of different widths")
        if name == "mul":
            for mask, other in (args, args[::-1]):
                if _is_mask(mask, equation.outvars[0].aval.shape):
                    return each(elementwise.masked, mask, dense(other))
        if name in elementwise.RULES:
            return each(functools.partial(elementwise.RULES[name], **params), *map(dense, args))
        if name in _RULES:
            return _RULES[name](*args, **params)
        # `.at[].apply` is a plain scatter that carries a function.
        if name in _MAKERS and not (name == "scatter" and params["update_jaxpr"]):
            return _MAKERS[name](self.graph, kinds[0], *args, **params)
        if name == "select_n":
            return _select(*args)
        if name == "cond":
            return self._cond(dense(args[0]).item(), params["branches"], args[1:])
        if name == "scan":
            return self._scan(params, args, [var.aval.shape for var in equation.outvars])
        if name in ("empty", "empty2"):
            return np.full(equation.outvars[0].aval.shape, self.graph.constant(0, kinds[0]))
        if name == "platform_index":
            here = [names is None or "cpu" in names for names in params["platforms"]]
            return boxed(self.graph.constant(here.index(True), INT))
        raise Unsupported(f'uses the primitive "{name}"')

    def _cond(self, index: Node, branches: Sequence[Jaxpr], args: list[Value]) -> list[Value]:
        if index.known:
            return self.run(branches[index.detail], args)
        masks = [_is(index, number) for number in range(len(branches))]
        outcomes = []
        for mask, branch in zip(masks, branches, strict=True):
            first = len(self.graph)
            outcomes.append((self.run(branch, args), mask, (first, len(self.graph))))
        # The cheapest branch always runs. Each other one runs if some lane takes it.
        (results, _, _), *others = sorted(outcomes, key=lambda outcome: len(range(*outcome[2])))
        for values, mask, span in others:
            skipped = span if len(range(*span)) >= _WORTH_SKIPPING else None
            results = [_either(mask, *pair, skipped) for pair in zip(values, results, strict=True)]
        return results

    def _scan(
        self, params: dict[str, Any], args: list[Value], shapes: list[tuple[int, ...]]
    ) -> list[Value]:
        self._turns += params["length"]
        if self._turns > MOST_NODES // 20:
            raise Unsupported(f"has loops of more than {MOST_NODES // 20:,} turns in all")
        fixed, carried = tracing.scan_counts(params)
        carry = args[fixed : fixed + carried]
        inputs = [structural.unstack(arg, 0) for arg in args[fixed + carried :]]
        outputs = [np.empty(shape, object) for shape in shapes[carried:]]
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            given = [*args[:fixed], *carry, *(rows[turn] for rows in inputs)]
            results = self.run(params["jaxpr"], given)
            carry = results[:carried]
            for output, result in zip(outputs, results[carried:], strict=True):
                output[turn, ...] = dense(result)
        return [*carry, *outputs]


def _is(index: Node, number: int) -> Node:
    """Return index == number. A two-way `cond` gets its index from a truth value: go back to it."""
    if index.op == "select" and all(arg.known for arg in index.args[1:]):
        mask, chosen, other = index.args
        return (mask & chosen.equals(number)) | (~mask & other.equals(number))
    return index.equals(number)
