"""Predictions for all of a sweep's cells, within a limit on their work."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxgtd.algorithms import TD
from jaxgtd.errors import Unavailable
from jaxgtd.problems.continuous import Circle
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.sweeps import premises
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.linearising import LinearModel, with_ratio
from jaxgtd.sweeps.models import ControlModel, Model, SaddleModel
from jaxgtd.sweeps.outlooks import Caution, Outlook, schedule_of
from jaxgtd.sweeps.plan import Plan
from jaxgtd.theory.curves import Schedule, exact_errors
from jaxgtd.theory.work import Budget

# What `run` spends on predictions: a fixed count of operations, and some for each update.
RUN_WORK = 5e8
WORK_PER_UPDATE = 0.3
# Eigenvalues, which the warnings need, have a limit of their own. It grows by this for each model.
_WORK_PER_MODEL = 1e6
_NOTES_OF_A_KIND = 4


class Forecast:
    """An outlook for each place in the result. Making one finds the cautions, and nothing more."""

    def __init__(self, plan: Plan, work: float) -> None:
        self.plan, self.budget, self._mean_budget = plan, Budget(work), Budget(work)
        places: dict[tuple[int, ...], list[Cell]] = {}
        for cell in sorted(plan.cells, key=lambda cell: cell.steps):
            places.setdefault(plan.layout.place(cell), []).append(cell)
        self.outlooks = {at: Outlook(cells, len(plan.steps)) for at, cells in places.items()}
        self._models: dict[Hashable, Model] = {}
        self._alike: dict[Model, list[Outlook]] = {}
        for outlook in self.outlooks.values():
            try:
                self._alike.setdefault(self._linearise(outlook), []).append(outlook)
            except Unavailable as reason:
                outlook.refuse(reason)
        self._for_each(Outlook.check_stability)

    def _for_each(self, stage: Callable[[Outlook], None]) -> None:
        """Run a stage on at most half of the work that is left, and the largest steps first."""
        with self.budget.share(1 / 2):
            for model, outlooks in self._alike.items():
                for outlook in sorted(outlooks, key=lambda each: -each.steps.scale):
                    stage(outlook)
                model.release()

    def _linearise(self, outlook: Outlook) -> Model:
        cell = outlook.cell
        premises.check_kind(cell)
        ratio, limits = premises.step_ratio(outlook.cells), self.plan.exact.limits(cell)
        key = cell.task, cell.algorithm, cell.sampling, ratio
        if key not in self._models:
            size = cell.features * (1 if cell.algorithm.controls or type(cell.learner) is TD else 2)
            self._mean_budget.left += _WORK_PER_MODEL
            self._mean_budget.spend(8 * size**3, "the mean update's matrix")
            if cell.algorithm.controls:
                premises.check_root(limits)
                self._models[key] = ControlModel(limits, cell.learner.bootstrap, self.budget)
            elif isinstance(cell.problem, SaddleProblem):
                self._models[key] = SaddleModel(cell, limits, self.budget)
            else:
                learner = with_ratio(cell.learner, ratio)
                self._models[key] = LinearModel(cell, learner, limits, self.budget)
        model = outlook.model = self._models[key]
        if model.contraction >= 0:
            outlook.room = premises.room(cell, limits, model.limit)
        return model

    def note_cautions(self) -> None:
        """Record each caution. Many of a kind become one, with a scale that does for them all."""
        kinds: dict[tuple[str, str], list[tuple[Cell, Caution]]] = {}
        for outlook in self.outlooks.values():
            for caution in outlook.cautions:
                kinds.setdefault((caution.fault, caution.side), []).append((outlook.cell, caution))
        for (_, side), found in kinds.items():
            cautions = [caution for _, caution in found]
            if len(set(map(str, cautions))) > _NOTES_OF_A_KIND:
                safest = (max if side == "above" else min)(cautions, key=lambda each: each.scale)
                cautions = [safest] * len(found)
            for (cell, _), caution in zip(found, cautions, strict=True):
                self.plan.note(cell, str(caution))

    def complete(self) -> None:
        """Find the asymptotes, and then as much of the exact curves as the work left allows."""
        self._for_each(Outlook.find_asymptote)
        batches: dict[Hashable, list[tuple[Outlook, Schedule, list[int]]]] = {}
        for outlook in self.outlooks.values():
            if outlook.model is None:
                continue
            try:
                _check_exact(outlook)
            except Unavailable as reason:
                outlook.reasons.append(f"there is no exact curve: {reason}")
                continue
            wanted: dict[Schedule, list[int]] = {}
            for cell in outlook.cells:
                wanted.setdefault(schedule_of(cell), []).extend(self.plan.checkpoints(cell))
            for schedule, steps in wanted.items():
                key = outlook.model, tuple(steps), schedule.power == 0
                batches.setdefault(key, []).append((outlook, schedule, steps))
        # Each batch has an equal share of what is left, so the short ones go first.
        ordered = sorted(
            batches.values(), key=lambda batch: (batch[0][1].power > 0, batch[0][2][-1])
        )
        for done, batch in enumerate(ordered):
            with self.budget.share(1 / (len(ordered) - done)):
                self._find_curves(batch)
        for outlook in dict.fromkeys(each for batch in ordered for each, _, _ in batch):
            _explain_gaps(outlook, self.plan.steps)
        for outlook in self.outlooks.values():
            outlook.check_length()

    def _find_curves(self, batch: list[tuple[Outlook, Schedule, list[int]]]) -> None:
        first, _, steps = batch[0]
        assert isinstance(first.model, LinearModel)
        try:
            process = first.model.process
        except Unavailable:
            return
        schedules, average = [schedule for _, schedule, _ in batch], first.cell.algorithm.average
        curves = exact_errors(process, schedules, np.array(steps), average, self.budget)
        for (outlook, _, _), curve in zip(batch, curves, strict=True):
            outlook.errors[np.searchsorted(self.plan.steps, steps)] = curve

    def table(self, name: str) -> tuple[tuple[str, ...], np.ndarray]:
        """Return an attribute of every outlook, over the result's dimensions."""
        layout, curve = self.plan.layout, name == "errors"
        shape = (*layout.shape, *[len(self.plan.steps)] * curve)
        values = np.full(shape, "", object) if name == "reason" else np.full(shape, np.nan)
        for place, outlook in self.outlooks.items():
            values[place] = getattr(outlook, name)
        return (*layout.dims, *["step"] * curve), values

    def asymptotic_errors(self) -> tuple[tuple[str, ...], np.ndarray]:
        steps = np.array([step or np.nan for step in self.plan.steps], float)
        values = np.full((*self.plan.layout.shape, steps.size), np.nan)
        for place, outlook in self.outlooks.items():
            terms = (outlook.exponent, outlook.constant), outlook.lesser
            values[place] = sum(constant * steps**exponent for exponent, constant in terms)
        return (*self.plan.layout.dims, "step"), np.where(steps > 0, values, np.nan)


def _check_exact(outlook: Outlook) -> None:
    """Refuse a cell whose runs the recursion does not describe exactly."""
    model, cell = outlook.model, outlook.cell
    if isinstance(model, SaddleModel):
        raise Unavailable("it is not computed for a saddle problem.")
    if not isinstance(model, LinearModel):
        raise Unavailable("a learner that chooses its actions is not linear.")
    if not isinstance(cell.problem, FiniteProblem) and type(cell.problem) is not Circle:
        raise Unavailable("a discretised problem gives only the limit.")
    second = getattr(cell.learner, "second_step_size", None)
    if second is not None and second.power and second.offset != cell.step_size.offset:
        raise Unavailable("the two schedules have different offsets.")
    if (radius := cell.algorithm.radius) is not None:
        for each in outlook.cells:
            schedule = schedule_of(each)
            if model.reach(schedule.total(each.steps), schedule.total(each.steps, 2)) > radius:
                raise Unavailable("a run may meet the projection. Leave out the radius.")


def _explain_gaps(outlook: Outlook, steps: tuple[int, ...]) -> None:
    if np.isinf(outlook.errors).any():
        outlook.errors[np.isinf(outlook.errors)] = np.nan
        outlook.reasons.append("the exact error overflows: the first steps are unstable.")
    elif (unknown := np.isnan(outlook.errors)).any():
        part = f" from step {steps[int(unknown.argmax())]:,} on" * (not unknown.all())
        outlook.reasons.append(f"the exact curve{part} is too large for the work limit.")


def forecast_variables(plan: Plan) -> dict[str, Any]:
    """Note what is wrong with the steps, and return the predictions that go in a result."""
    updates = plan.description.seeds * sum(cell.steps for cell in plan.cells)
    forecast = Forecast(plan, RUN_WORK + WORK_PER_UPDATE * updates)
    forecast.note_cautions()
    if "squared_error" not in plan.measures:
        return {}
    forecast.complete()
    found = {
        "predicted_squared_error": forecast.table("errors"),
        "asymptotic_squared_error": forecast.asymptotic_errors(),
        "predicted_exponent": forecast.table("exponent"),
    }
    known = {name: table for name, table in found.items() if not np.isnan(table[1]).all()}
    return known | {"prediction_reason": forecast.table("reason")}
