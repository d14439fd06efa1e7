"""One run of a sweep again, in plain JAX."""

import math
from collections.abc import Mapping
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgtd.engines.program import FOLD_EVERY, Carry
from jaxgtd.errors import InputError, located, suggestion
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.config.description import SweepLike, describe
from jaxgtd.sweeps.execution.devices import on_host
from jaxgtd.sweeps.planning.grids import Members
from jaxgtd.sweeps.planning.groups import Group, find_groups
from jaxgtd.sweeps.planning.plan import Plan, make_plan
from jaxgtd.sweeps.planning.recording import Recording
from jaxgtd.typing import PyTree
from jaxgtd.values import canonical, count, shown

_MOST_BYTES = 2**31


def _matches(label: object, wanted: object) -> bool:
    if isinstance(label, float) and isinstance(wanted, Real):
        return math.isclose(label, wanted, rel_tol=1e-6)
    return canonical(label) == canonical(wanted) if isinstance(label, str) else label == wanted


def _find_cell(plan: Plan, wanted: Mapping[str, object]) -> Cell:
    """Return the cell with these labels. Among horizons, it is the longest unless one is named."""
    left = {cell: plan.layout.labels(cell) | {"steps": cell.steps} for cell in plan.cells}
    for name, value in wanted.items():
        known = list(dict.fromkeys(labels[name] for labels in left.values() if name in labels))
        if not known:
            names = {name for labels in left.values() for name in labels}
            raise InputError(f"cell: there is no axis {shown(name)}. {suggestion(name, names)}")
        value = np.asarray(value).tolist()  # it may come straight from a result
        left = {cell: labels for cell, labels in left.items() if _matches(labels.get(name), value)}
        if not left:
            raise InputError(f"cell: {name} is never {shown(value)}, but {shown(known)}.")
    longest = max(left, key=lambda cell: cell.steps)
    for name, value in (pair for labels in left.values() for pair in labels.items()):
        if name != "steps" and left[longest].get(name) != value:
            raise InputError(f"several cells fit. Choose one, as in cell={{{name!r}: {value!r}}}.")
    return longest


def _find_run(plan: Plan, cell: Cell, seed: int) -> tuple[Group, Members]:
    return next(
        (group, Members(*np.array([[row], [cells.index(cell)], [seed]])))
        for group in find_groups(plan, Recording({}, {}, 0, []))
        for row, cells in enumerate(group.grid.cells)
        if cell in cells
    )


def _states(group: Group, members: Members, steps: int) -> PyTree:
    program, (tables, *rows) = group.program, jax.tree.map(jnp.asarray, group.grid.inputs(members))
    stream, setting = jax.tree.map(lambda leaf: leaf[0], rows)
    given, weights = (tables, stream, setting), jnp.asarray(group.grid.weights(members)[0, 0])

    def step(carry: Carry, t: Array) -> tuple[Carry, PyTree]:
        shared, sample = program.sample(tables, stream, carry.shared, program.noise(stream, t))
        own = program.update(*given, carry.own, sample, program.schedule(setting, t))
        own = program.refresh(own) if program.refreshed_length else own
        own = lax.cond((t + 1) % FOLD_EVERY == 0, program.fold, lambda same: same, own)
        return Carry(shared, own), program.step.shown_state(own.learner)

    carry = Carry(program.start_shared(tables, stream), program.start_own(*given, weights))
    if not (jax.debug_nans.value or jax.debug_infs.value):
        return lax.scan(step, carry, jnp.arange(steps, dtype=jnp.int32))[1]
    # JAX cannot say where in a scan a NaN arose, so here each step is a call of its own.
    jitted, states = jax.jit(step), []
    for t in range(steps):
        try:
            carry, state = jitted(carry, np.int32(t))
        except FloatingPointError as error:
            error.add_note(f"This was update {t + 1:,} of the run.")
            raise
        states.append(state)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)


@on_host()
def trajectory(
    sweep: SweepLike,
    seed: int = 0,
    cell: Mapping[str, object] | None = None,
    *,
    steps: int | None = None,
) -> PyTree:
    """Run one seed of one cell again, and return its state after each step, stacked.

    It runs in plain JAX on the CPU, so `jax.debug_nans`, `jax.disable_jit` and `print` work. It
    has the sweep's random numbers, and so agrees with the sweep to rounding.

    Args:
        sweep: The path of a sweep file, or a dict shaped like one.
        seed: The run's place along the result's `seed`.
        cell: The value of each axis, by its name in the result.
        steps: How many steps to make; by default the sweep's.

    >>> sweep = {"steps": 100, "problem": "boyan", "algorithm": "td", "step_size": 0.1}
    >>> trajectory(sweep, seed=17).weights.shape
    (100, 4)
    """
    if not isinstance(cell, Mapping | None):
        raise InputError(f'cell must be a dict such as {{"scale": 0.3}}, not {shown(cell)}.')
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        plan = make_plan(describe(sweep))
        chosen = _find_cell(plan, cell or {})
        seed = count("seed", seed, least=0, most=plan.description.seeds - 1)
        steps = count("steps", chosen.steps if steps is None else steps, most=chosen.steps)
        group, members = _find_run(plan, chosen, seed)
        with located(plan.description.origin), group.precision():
            leaves = jax.tree.leaves(group.one_run.own.learner)
    if steps > (most := _MOST_BYTES // max(1, sum(x.size * x.dtype.itemsize for x in leaves))):
        raise InputError(f"the states would take over 2 GB. Pass steps={most}, or fewer.")
    with group.precision():
        return _states(group, members, steps)
