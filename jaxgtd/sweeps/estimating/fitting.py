"""A cell's estimated model. Cells that differ only in their step sizes share its measurements."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable, optional
from jaxgtd.experiments.base import Experiment
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.estimating.probing import MAIN, Clocks, Prober
from jaxgtd.sweeps.estimating.searching import GROUPS, Pilot, Search, Slopes, beyond_noise, grouped
from jaxgtd.theory.predictions.estimated_model import EstimatedModel
from jaxgtd.theory.predictions.updates import ESTIMATED, Update
from jaxgtd.theory.solutions.solution import FixedPoint, Solution
from jaxgtd.theory.work import Budget
from jaxgtd.typing import Floats

# In the limit a faster clock's steps are infinitely larger. This many times stands for that.
_FASTER = 1e6


def _clocks(cell: Cell) -> tuple[Clocks, float | None]:
    """Return the cell's step sizes by the power at which they fall, and any faster one's power."""
    main, schedules = cell.step_size, cell.experiment.algorithm.schedules
    by_power = {main.power: {MAIN: main}}
    for name, size in schedules.items():
        if size.schedule is not None or size.power > main.power:
            raise Unavailable(
                f"{name} follows a schedule of its own, or falls faster than the step."
            )
        if size.power or (not main.power and name.endswith("step_size")):
            by_power.setdefault(size.power, {})[name] = size
    if len(by_power) > 2 or (len(by_power) == 2 and min(by_power) <= main.power / 2):
        raise Unavailable("the other step sizes must share a power above half of the step's.")
    clocks = tuple(
        tuple((name, size.scale / next(iter(sizes.values())).scale) for name, size in sizes.items())
        for sizes in by_power.values()
    )
    return clocks, min(by_power) if len(by_power) > 1 else None


def _reference(experiment: Experiment) -> tuple[Floats | None, Floats]:
    """Return the θ* that errors are measured from, if any, and the projection on what counts."""
    counted = np.eye(experiment.features)
    found = optional(lambda: experiment.exact.references("squared_error"))
    if found is None:
        return None, counted
    if len(found) > 1:
        raise Unavailable(f"there are {len(found)} stable fixed points, so no one limit.")
    if isinstance(reference := found[0], Solution):
        counted -= reference.free_directions.T @ reference.free_directions
    return reference.vector if isinstance(reference, FixedPoint) else reference.fixed_point, counted


class _Measured(NamedTuple):
    search: Search
    slopes: Slopes
    noise: Floats  # each group's Γ, or nothing if there is no noise
    limits: Floats  # each group's limit of the estimate
    offsets: Floats  # and that less θ*, or zeros if the two cannot be told apart

    def model(self, kept: Floats, faster: float, faster_decay: float | None) -> EstimatedModel:
        """Return the model of some groups. The second clock's steps are `faster` times as large."""
        seen, clocks = self.search.seen, [1, faster][: self.slopes.matrix.shape[1]]
        matrix = seen.T @ np.tensordot(clocks, self.slopes.matrix[kept].mean(axis=0), 1) @ seen
        mixed = np.kron(clocks, seen.T)
        noise = (
            (lambda: mixed @ self.noise[kept].mean(axis=0) @ mixed.T) if self.noise.size else None
        )
        update = Update(
            matrix,
            reachable=np.eye(len(matrix)),
            limit=np.zeros(len(matrix)),
            noise=noise,
            source=ESTIMATED,
            first_order=False,
            is_affine=False,
            faster_decay=faster_decay,
            no_curve="the theory was estimated.",
        )
        at_limit = self.offsets[kept].mean(axis=0), self.limits[kept].mean(axis=0)
        return EstimatedModel(update, None, Budget(np.inf), self.slopes.view @ seen, *at_limit)


def _measure(experiment: Experiment, prober: Prober, pilot: Pilot) -> _Measured:
    fixed_point, counted = _reference(experiment)
    search = Search(prober, pilot, counted)
    search.find_limit()
    slopes = search.final_slopes()
    drifts, noise = search.final_noise()
    limits = slopes.estimate + drifts.sum(axis=1) @ search.inverse.T @ slopes.view.T
    offsets = 0 * limits if fixed_point is None else (limits - fixed_point) @ counted
    # Rounding the step's own numbers moves its root, by as much as A's condition allows.
    condition = np.linalg.cond(search.seen.T @ search.inverse @ search.seen)
    rounding = (30 + condition) * prober.precision * max(search.size, abs(limits).max())
    if beyond_noise(offsets).max() < rounding:
        offsets = 0 * offsets
    return _Measured(search, slopes, noise, limits, offsets)


def _misfit(model: EstimatedModel, size: float, estimates: Floats, counted: Floats) -> float:
    """Return the share by which trial runs surely miss the floor of a constant step."""
    squares = (((estimates - model.limit) @ counted) ** 2).sum(axis=1)
    return max(0.0, float(beyond_noise(grouped(squares) / (size * np.trace(model.spread)) - 1)))


def estimated_model(cell: Cell, threads: int) -> EstimatedModel:
    """Return the cell's model, or raise `Unavailable` with why the method does not apply."""
    experiment, step_size = cell.experiment, cell.step_size
    if not experiment.reads_step_size:
        raise Unavailable(f"{experiment.algorithm.name}.step does not use its step size.")
    clocks, faster_decay = _clocks(cell)
    with experiment.precision():
        prober = Prober(cell, clocks, threads)
        pilot = Pilot(prober)
        key = _Measured, experiment, clocks
        measured = experiment.shared.once(key, lambda: _measure(experiment, prober, pilot))
        every = np.ones(GROUPS, bool)
        model = measured.model(every, _FASTER, faster_decay)
        if model.contraction > 0:
            measured.search.check_attracts(pilot)
        estimates = prober.estimates(pilot.last)[0]
    if model.noisy and faster_decay is not None:
        farther = measured.model(every, 10 * _FASTER, faster_decay)
        if not np.isclose(np.trace(farther.spread), np.trace(model.spread), rtol=0.01):
            raise Unavailable("the estimate depends on what the larger steps move.")
    others = [measured.model(kept, _FASTER, faster_decay) for kept in ~np.eye(GROUPS, dtype=bool)]
    model = replace(model, jackknife=others)
    if (
        model.noisy
        and not step_size.power
        and model.contraction * step_size.scale * pilot.steps > 5
    ):
        misfit = _misfit(model, step_size.scale, estimates, _reference(experiment)[1])
        return replace(model, misfit=misfit)
    return model
