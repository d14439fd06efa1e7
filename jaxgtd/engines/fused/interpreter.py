"""Walks a jaxpr, and turns it into nodes of a graph."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    WORD,
    Graph,
    Kind,
    Node,
    Unsupported,
    repeat,
    too_large,
    where,
)
from jaxgtd.engines.fused.rewrites import REWRITES
from jaxgtd.engines.fused.views import (
    Dense,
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
# A scan is unrolled while the graph has at most this many nodes, and always if it is this short.
_UNROLLED_NODES, _SHORT_SCAN = 24_000, 8
_MOST_TURNS = 10_000  # unrolled, in all
# A real loop keeps its values in registers or on the stack, and selects each of them at each turn.
_MOST_CARRIED = 512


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


def _words(values: Sequence[Value]) -> list[Node]:
    """Return the nodes of some arrays, with two for each key."""
    nodes = (node for value in values for node in dense(value).flat)
    return [word for node in nodes for word in (node.args if node.op == "key" else [node])]


def _shaped(words: Sequence[Node], models: Sequence[Value]) -> list[Dense]:
    """Undo `_words`, for arrays like the `models`."""
    rest = iter(words)

    def taken(model: Node) -> Node:
        return keys.key_of(next(rest), next(rest)) if model.op == "key" else next(rest)

    return [each(taken, dense(model)) for model in models]


def _size(values: Sequence[Value]) -> int:
    return sum(math.prod(value.shape) for value in values)


class Interpreter:
    """Adds jaxprs to a graph. `constants` collects the arrays that they close over."""

    def __init__(self, graph: Graph, constants: list[Memory]) -> None:
        self.graph, self._constants = graph, constants
        self._closed_over: dict[int, tuple[object, Value]] = {}
        self._turns = 0
        self._masks: list[Node] = []  # of the branches and loops that the walk is inside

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
        if name in REWRITES:
            rewrite = functools.partial(REWRITES[name], **params)
            return self.run(tracing.jaxpr_of(rewrite, equation.invars), args)
        if name == "select_n":
            return _select(*args)
        if name == "cond":
            return self._cond(dense(args[0]).item(), params["branches"], args[1:])
        if name == "scan":
            return self._scan(params, args, [var.aval for var in equation.outvars])
        if name == "while":
            return self._while(params, args)
        if name in ("empty", "empty2"):
            return self._zeros(equation.outvars[0].aval)
        if name == "platform_index":
            here = [names is None or "cpu" in names for names in params["platforms"]]
            return boxed(self.graph.constant(here.index(True), INT))
        raise Unsupported(f'uses the primitive "{name}"')

    @contextmanager
    def _only_where(self, mask: Node) -> Iterator[None]:
        """Keep the other lanes out of any loop, which for them might never end."""
        self._masks.append(mask)
        yield
        self._masks.pop()

    def _cond(self, index: Node, branches: Sequence[Jaxpr], args: list[Value]) -> list[Value]:
        if index.known:
            return self.run(branches[index.detail], args)
        masks = [_is(index, number) for number in range(len(branches))]
        outcomes = []
        for mask, branch in zip(masks, branches, strict=True):
            first = len(self.graph)
            with self._only_where(mask):
                outcomes.append((self.run(branch, args), mask, (first, len(self.graph))))
        # The cheapest branch always runs. Each other one runs if some lane takes it.
        (results, _, _), *others = sorted(outcomes, key=lambda outcome: len(range(*outcome[2])))
        for values, mask, span in others:
            skipped = span if len(range(*span)) >= _WORTH_SKIPPING else None
            results = [_either(mask, *pair, skipped) for pair in zip(values, results, strict=True)]
        return results

    def _loop(
        self,
        test: Callable[[list[Value]], Node],
        turn: Callable[[list[Value]], list[Value]],
        start: list[Value],
    ) -> list[Value]:
        """Return what `while test(carry): carry = turn(carry)` leaves in each lane."""
        if _size(start) > _MOST_CARRIED:
            raise Unsupported(
                f"carries {_size(start):,} numbers round a loop, over {_MOST_CARRIED}"
            )

        def on_words(words: Sequence[Node]) -> list[Node]:
            with self._only_where(words[0]):
                carry = turn(_shaped(words[1:], start))
                return [test(carry), *_words(carry)]

        enters = functools.reduce(operator.and_, self._masks, test(start))
        return _shaped(repeat([enters, *_words(start)], on_words)[1:], start)

    def _while(self, params: dict[str, Any], args: list[Value]) -> list[Value]:
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def going(carry: list[Value]) -> Dense:  # `vmap` makes this an array
            return dense(self.run(params["cond_jaxpr"], [*args[:first], *carry])[0])

        def turn(carry: list[Value]) -> list[Value]:
            results = self.run(params["body_jaxpr"], [*args[first:last], *carry])
            if not params["cond_jaxpr"].out_avals[0].shape:
                return results
            mask, pairs = going(carry).T, zip(results, carry, strict=True)
            return [each(where, mask, dense(new).T, old.T).T for new, old in pairs]

        def test(carry: list[Value]) -> Node:
            return functools.reduce(operator.or_, going(carry).flat)

        return self._loop(test, turn, args[last:])

    def _scan(self, params: dict[str, Any], args: list[Value], avals: list[Any]) -> list[Value]:
        length, (fixed, carried) = params["length"], tracing.scan_counts(params)
        carry, inputs = args[fixed : fixed + carried], args[fixed + carried :]
        computed = [x for x in inputs if not (isinstance(x, View) or _is_known(x))]
        can_roll = length > _SHORT_SCAN and _size([*avals, *computed]) < _MOST_CARRIED
        if self._turns + length > _MOST_TURNS:
            if can_roll:
                return self._rolled(params, args, avals)
            raise Unsupported(f"has loops of more than {_MOST_TURNS:,} turns in all to unroll")
        self._turns += length
        rows = [structural.unstack(x, 0) for x in inputs]
        outputs = [np.empty(aval.shape, object) for aval in avals[carried:]]
        for turn in range(length)[:: -1 if params["reverse"] else 1]:
            if can_roll and len(self.graph) > _UNROLLED_NODES:
                return self._rolled(params, args, avals)
            results = self.run(params["jaxpr"], [*args[:fixed], *carry, *(x[turn] for x in rows)])
            carry = results[:carried]
            for output, result in zip(outputs, results[carried:], strict=True):
                output[turn, ...] = dense(result)
        return [*carry, *outputs]

    def _rolled(self, params: dict[str, Any], args: list[Value], avals: list[Any]) -> list[Value]:
        """Run a scan as a real loop, which carries the count of turns and the outputs too."""
        length, (fixed, carried) = params["length"], tracing.scan_counts(params)
        inputs, zero = (
            [self._tabulated(x) for x in args[fixed + carried :]],
            self.graph.constant(0, INT),
        )

        def turn(values: list[Value]) -> list[Value]:
            count, carry, outputs = (
                dense(values[0]).item(),
                values[1:][:carried],
                values[1:][carried:],
            )
            at = length - 1 - count if params["reverse"] else count
            rows = [indexing.row(x, at) for x in inputs]
            results = self.run(params["jaxpr"], [*args[:fixed], *carry, *rows])
            outputs = [
                indexing.with_row(x, at, row)
                for x, row in zip(outputs, results[carried:], strict=True)
            ]
            return [boxed(count + 1), *results[:carried], *outputs]

        outputs = [self._zeros(aval) for aval in avals[carried:]]
        start = [boxed(zero), *args[fixed : fixed + carried], *outputs]
        return self._loop(lambda values: dense(values[0]).item() < length, turn, start)[1:]

    def _zeros(self, aval: Any) -> Dense:
        if aval.dtype in KINDS:
            return np.full(aval.shape, self.graph.constant(0, aval.dtype))
        return keys.wrap(np.full((*aval.shape, 2), self.graph.constant(0, WORD)))

    def _tabulated(self, x: Value) -> Value:
        """Put an array of constants in memory, where an index finds its entry in one step."""
        if isinstance(x, View) or not (x.size and _is_known(x)):
            return x
        values = np.array([node.detail for node in x.flat]).reshape(x.shape)
        return self._constant(values, values)


def _is_known(x: Dense) -> bool:
    return all(node.known for node in x.flat)


def _is(index: Node, number: int) -> Node:
    """Return index == number. A two-way `cond` gets its index from a truth value: go back to it."""
    if index.op == "select" and all(arg.known for arg in index.args[1:]):
        mask, chosen, other = index.args
        return (mask & chosen.equals(number)) | (~mask & other.equals(number))
    return index.equals(number)
