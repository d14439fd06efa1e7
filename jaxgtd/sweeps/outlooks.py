"""What is predicted of one place in a result: a cell, with all of its horizons."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.linearising import LinearModel
from jaxgtd.sweeps.models import Cancelling, Model
from jaxgtd.sweeps.premises import steps_of
from jaxgtd.theory.asymptotes import Asymptote, asymptote, noiseless, safe_scale
from jaxgtd.theory.curves import Schedule
from jaxgtd.theory.floors import Settled

_FIRST_ORDER = "the constant holds to first order in the step size."
_SCATTERED = "the projection is active at the limit: the step scatters the weights to the edge."


class Caution(NamedTuple):
    """A fault in a cell's steps, with the scale that would mend it, if one would."""

    fault: str
    side: str = ""  # "above" or "below"
    scale: float = math.nan

    def __str__(self) -> str:
        if not self.side:
            return f"{self.fault}."
        return f"{self.fault}. A scale {safe_scale(self.side, self.scale)} would mend that."


def schedule_of(cell: Cell) -> Schedule:
    step = cell.step_size
    return Schedule(step.scale, step.power, step.offset)


def _step_limits(model: Model) -> tuple[float, float]:
    """Return a step below which the mean update is stable, and one above which it is not."""
    rates = model.rates
    if model.extragradient:
        return 1 / float(np.abs(rates).max()), 2 / float(np.abs(rates).max())
    limit = float((2 * rates.real / np.abs(rates) ** 2).min())
    return limit, limit


def _overshoots(model: Model, schedule: Schedule, unsafe: float) -> bool:
    """Whether the steps above `unsafe` stretch the mean's distance over a thousandfold."""
    if schedule.at(0) <= unsafe:
        return False
    with np.errstate(all="ignore"):
        sizes = schedule.scale / (np.arange(200) + schedule.offset) ** schedule.power
        moves = np.outer(sizes[sizes > unsafe], model.rates)
        stretch = np.abs(1 - moves + model.extragradient * moves**2).prod(axis=0)
    return not stretch.max() <= 1e3


class Outlook:
    """Filled in by stages, so that the cheap answers for every cell come before any dear one."""

    def __init__(self, cells: Sequence[Cell], checkpoints: int) -> None:
        self.cells, self.cell, self.steps = cells, cells[-1], steps_of(cells)
        self.model: Model | None = None  # None once nothing is to be predicted
        self.room = math.inf  # between the limit and the edge of the ball
        self.cautions: list[Caution] = []
        self.settled: Settled | None = None
        self.exponent = self.constant = math.nan
        self.lesser = Asymptote().lesser
        self.errors = np.full(checkpoints, np.nan)
        self.reasons: list[str] = []

    @property
    def reason(self) -> str:
        first, *rest = dict.fromkeys(filter(None, self.reasons)) or [""]
        return " ".join([first, *(text[0].upper() + text[1:] for text in rest)])

    @property
    def _projects(self) -> bool:
        return self.cell.algorithm.radius is not None or self.room < math.inf

    def refuse(self, reason: object) -> None:
        self.model, self.reasons = None, [str(reason)]

    def _caution(self, fault: str, share: float) -> Caution:
        """Record a fault that would go if the steps were `share` times as large."""
        known = 0 < share * self.steps.scale < math.inf
        side = "above" if share >= 1 else "below"
        self.cautions.append(Caution(fault, side * known, self.steps.scale * share))
        return self.cautions[-1]

    def _diverges(self, fault: str, share: float = math.nan) -> None:
        ending = "cannot converge" if self._projects else "diverges"
        self.refuse(
            self._caution(f"{fault}, so {type(self.cell.learner).__name__} {ending}", share)
        )

    def check_stability(self) -> None:
        model, steps = self.model, self.steps
        if model is None:
            return
        if model.contraction < 0:
            return self._diverges("the mean update is unstable at every step size")
        if model.contraction == 0:
            return self.refuse("the mean update does not contract in every direction that counts.")
        if isinstance(model, LinearModel) and not steps.decay and not model.wanders:
            # Where it can be afforded this test is exact, and the one of the mean is not needed.
            with suppress(Unavailable):
                return self._check_mean_square(model)
        schedule, (safe, unsafe) = schedule_of(self.cell), _step_limits(model)
        if schedule.at(self.cell.steps - 1) > unsafe:
            return self._diverges("the step is unstable in the mean", safe / schedule.at(0))
        if not self._projects and _overshoots(model, schedule, unsafe):
            fault = "the first steps are unstable, and the error grows over a millionfold"
            self._caution(f"{fault} unless the offset is raised", safe / schedule.at(0))
        if steps.decay and not steps.converge:
            fault = "the steps have a bounded sum, so the error stops falling. Lower their power"
            self._caution(fault, math.nan)
        elif steps.decay == 1 and (speed := 2 * steps.scale * model.contraction) <= 1 + 1e-9:
            fault = "the steps are too small for the rate 1/T, since 2gκ ≤ 1"
            self._caution(fault, max(1, 1 / speed))

    def _check_mean_square(self, model: LinearModel) -> None:
        size, share = self.steps.scale, math.nan
        if not model.is_stable(size):
            with suppress(Unavailable):
                share = model.stable_step(min(size, _step_limits(model)[1])) / size
            self._diverges("the step is unstable in mean square", share)

    def find_asymptote(self) -> None:
        model, average = self.model, self.cell.algorithm.average
        if model is None:
            return
        if (
            isinstance(model, LinearModel)
            and model.noisy
            and not (self.steps.decay or model.wanders)
        ):
            with suppress(Unavailable):
                self.settled = model.settled(self.steps.scale)
        try:
            if model.wanders:
                found = Asymptote(reason="samples move θ among the solutions, so it has no limit.")
            elif model.miss:
                reached = self.steps.converge
                reason = "the learner's limit is not the fixed point that it is measured against."
                found = Asymptote(0.0, model.miss if reached else math.nan, reason)
            elif self.steps.decay:
                found = asymptote(model, self.steps, average)
            elif not model.noisy:
                found = noiseless(self.steps, average)
            else:
                found = self._floor(model) if average == "none" else self._averaged(model)
        except Cancelling as reason:
            found = Asymptote(reason=str(reason))
        if self.settled is not None and self.settled.floor > self.room**2:
            return self.refuse(_SCATTERED)
        if found.exponent == 0 and not model.miss and found.constant > self.room**2:
            return self.refuse(_SCATTERED)
        self.exponent, self.constant, self.lesser = found.exponent, found.constant, found.lesser
        self.reasons.append(found.reason)

    def check_length(self) -> None:
        """Say if a run ends far from its asymptote, where no exact value shows that."""
        if self.model is None or math.isnan(self.constant) or not math.isnan(self.errors[-1]):
            return
        if (time := self.model.contraction * schedule_of(self.cell).total(self.cell.steps)) < 1:
            self.reasons.append(f"the run is too short to near this limit: κΣα is only {time:.2g}.")

    def _floor(self, model: Model) -> Asymptote:
        if self.settled is not None:
            return Asymptote(0.0, self.settled.floor)
        try:
            return Asymptote(0.0, self.steps.scale * model.spread, _FIRST_ORDER)
        except Unavailable as reason:
            return Asymptote(0.0, reason=str(reason))

    def _averaged(self, model: Model) -> Asymptote:
        """The error is variance/T + bias². The larger term at the last step is the one given."""
        reason = ""
        if self.settled is not None:
            variance, bias = self.settled.variance, self.settled.bias
            bias *= bias > 1e-20 * self.settled.floor
        else:
            try:
                variance, reason = model.variance, _FIRST_ORDER
            except Unavailable as cause:
                return Asymptote(reason=str(cause))
            try:
                bias = float(np.sum((self.steps.scale * model.inverse @ model.pull()) ** 2))
            except Unavailable:
                until = "The error ends at a floor of order α², which is not known."
                return Asymptote(-1.0, variance * self._shortening, f"{reason} {until}")
        variance *= self._shortening
        if bias > variance / self.cell.steps:
            return Asymptote(0.0, bias, reason, (-1.0, variance))
        if bias:
            self.reasons.append(
                f"the error ends at a floor of {bias:.3g}, from the average's bias."
            )
        return Asymptote(-1.0, variance, reason, (0.0, bias))

    @property
    def _shortening(self) -> int:
        return 2 if self.cell.algorithm.average == "tail" else 1
