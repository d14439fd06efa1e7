"""Getting a program's jaxprs from JAX, in the same form on every version of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgtd.engines.program import Carry, Inputs, Program, Refreshing
from jaxgtd.typing import PyTree

# Primitives that only call another jaxpr, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Stage(NamedTuple):
    """A jaxpr from the leaves of some of a run's parts, in order, to the leaves of others."""

    jaxpr: Jaxpr
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Traced(NamedTuple):
    parts: dict[str, PyTree]  # the shapes and types in one run
    noise: Stage
    schedule: Stage
    step: Stage
    fold: Stage
    # For a `Refreshing` program: its test, its pass, and that pass on one entry of each long array.
    needs_refresh: Stage | None = None
    refresh: Stage | None = None
    refresh_entry: Stage | None = None


def one_run(inputs: Inputs, carry: Carry) -> dict[str, PyTree]:
    """Return the shapes and types that one run of a block sees."""

    def shapes(tree: PyTree, axes: int) -> PyTree:
        def shape(leaf: Array) -> jax.ShapeDtypeStruct:
            kind = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct(np.shape(leaf)[axes:], kind)

        return jax.tree.map(shape, tree)

    trees = map(shapes, (*inputs, *carry), (0, 1, 1, 1, 2))
    return dict(zip((*Inputs._fields, *Carry._fields), trees, strict=True))


def jaxpr_of(function: Callable[..., PyTree], variables: Sequence[Any]) -> Jaxpr:
    """Trace a function of arrays that have the shapes and types of `variables`."""
    shapes = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables)
    return jax.jit(function).trace(*shapes).lojax.jaxpr


def _kinds(tree: PyTree) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree)]


def trace(program: Program, run: dict[str, PyTree]) -> Traced:
    parts = {**run, "time": jax.ShapeDtypeStruct((), np.int32)}

    def stage(function: Callable[..., tuple[PyTree, ...]], reads: str, writes: str) -> Stage:
        # `lojax` has the same primitives on every version, where `make_jaxpr` does not.
        # A GPU's default precision in a matrix product is lower than float32's.
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(function).trace(*(parts[name] for name in reads.split())).lojax
        for name, result in zip(writes.split(), lowered.out_info, strict=True):
            if (old := _kinds(parts.setdefault(name, result))) != _kinds(result):
                raise TypeError(f"A step changed the {name} state from {old} to {_kinds(result)}.")
        return Stage(lowered.jaxpr, tuple(reads.split()), tuple(writes.split()))

    def step(*args: PyTree) -> tuple[PyTree, PyTree]:
        tables, stream, setting, shared, own, noise, scheduled = args
        shared, sample = program.sample(tables, stream, shared, noise)
        return shared, program.update(tables, stream, setting, own, sample, scheduled)

    traced = Traced(
        parts,
        stage(lambda *args: (program.noise(*args),), "streams time", "noise"),
        stage(lambda *args: (program.schedule(*args),), "settings time", "scheduled"),
        stage(step, "tables streams settings shared own noise scheduled", "shared own"),
        stage(lambda own: (program.fold(own),), "own", "own"),
    )
    if not (isinstance(program, Refreshing) and program.refreshed_length):
        return traced

    def entry(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_long = leaf.shape == (program.refreshed_length,)
        return jax.ShapeDtypeStruct((), leaf.dtype) if is_long else leaf

    parts["entry"] = jax.tree.map(entry, parts["own"])
    return traced._replace(
        needs_refresh=stage(lambda own: (program.needs_refresh(own),), "own", "due"),
        refresh=stage(lambda own: (program.refresh(own),), "own", "own"),
        refresh_entry=stage(lambda own: (program.refresh(own),), "entry", "entry"),
    )


def constants(jaxpr: Jaxpr) -> list[tuple[Var, Any]]:
    """Return the variables that a jaxpr closes over, each with its value."""
    variables = getattr(jaxpr, "jaxpr", jaxpr).constvars
    return list(zip(variables, getattr(jaxpr, "consts", ()), strict=True))


def applied(equation: JaxprEqn, *operands: Array) -> list[Array]:
    """Return the results of one equation of a jaxpr."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constant, and how many are carried."""
    if "ft_in" in params:
        fixed, carried, _ = params["ft_in"].unpack()
        return len(fixed), len(carried)
    return params["num_consts"], params["num_carry"]


# JAX has no public name for what its samplers' primitives do. These imports are late, so that a
# version that moves them costs only a fall back to the xla engine.
def gamma_draw(key: Array, shape: Array, log_space: bool) -> Array:
    from jax._src.random.core import _gamma_one

    return _gamma_one(key, shape, log_space)


def poisson_draws(key: Array, rate: Array, dtype: np.dtype, **_: object) -> Array:
    """Do what the primitive does. jax 0.10 has none, and traces to the loops themselves."""
    from jax._src.random.core import _poisson_impl_local  # type: ignore[attr-defined]

    return _poisson_impl_local(key, rate, dtype=dtype)
