"""What is predicted of one place in a result: a cell, with all of its horizons."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.linearising import Cancelling, LinearModel, Model
from jaxgtd.sweeps.premises import steps_of
from jaxgtd.theory.asymptotes import Asymptote, asymptote, noiseless
from jaxgtd.theory.curves import Schedule
from jaxgtd.theory.floors import Settled, settle, stable_step


class Caution(NamedTuple):
    """A fault in a cell's steps, with the scale that would mend it, if one would."""

    fault: str
    side: str = ""  # "above" or "below"
    scale: float = math.nan

    def __str__(self) -> str:
        if not self.side:
            return f"{self.fault}."
        # Rounded towards safety, so that the scale as printed does do.
        unit = 10.0 ** (math.floor(math.log10(self.scale)) - 2)
        shown = (math.ceil if self.side == "above" else math.floor)(self.scale / unit) * unit
        return f"{self.fault}. A scale {self.side} {shown:.3g} would do."


def schedule_of(cell: Cell) -> Schedule:
    step = cell.step_size
    return Schedule(step.scale, step.power, step.offset)


class Outlook:
    """Filled in by stages, so that the cheap answers for every cell come before any dear one."""

    def __init__(self, cells: Sequence[Cell], checkpoints: int) -> None:
        self.cells, self.cell, self.steps = cells, cells[-1], steps_of(cells)
        self.model: Model | None = None  # None once nothing is to be predicted
        self.room = math.inf  # between the limit and the edge of the ball
        self.caution: Caution | None = None
        self.settled: Settled | None = None
        self.exponent = self.constant = math.nan
        self.other_term = (0.0, 0.0)  # a lesser (exponent, constant) that the asymptote includes
        self.errors = np.full(checkpoints, np.nan)
        self.reasons: list[str] = []

    @property
    def reason(self) -> str:
        first, *rest = dict.fromkeys(filter(None, self.reasons)) or [""]
        return " ".join([first, *(text[0].upper() + text[1:] for text in rest)])

    def refuse(self, reason: object) -> None:
        self.model, self.reasons = None, [str(reason)]

    def _unstable(self, fault: str, step: float = math.nan) -> None:
        """`step` is one at which the run's last update would be stable."""
        ending = "diverges" if self.cell.algorithm.radius is None else "cannot converge"
        fault = f"{fault}, so {type(self.cell.learner).__name__} {ending}"
        last = schedule_of(self.cell).at(self.cell.steps - 1)
        known = 0 < step < last < math.inf
        self.caution = Caution(fault, "below" * known, self.steps.scale * step / last)
        self.refuse(self.caution)

    def check_mean(self) -> None:
        """Find the faults that the eigenvalues of the mean update show."""
        model, steps = self.model, self.steps
        if model is None:
            return
        if model.contraction < 0:
            return self._unstable("the mean update is unstable at every step size")
        if model.contraction == 0:
            return self.refuse("the mean update does not contract in every direction that counts.")
        largest = float((2 * model.rates.real / np.abs(model.rates) ** 2).min())
        if getattr(model, "extragradient", False):
            # The midpoint damps rotation, so only a step past 1/|λ| is sure to overshoot.
            largest = max(largest, 1 / float(np.abs(model.rates).max()))
        if schedule_of(self.cell).at(self.cell.steps - 1) > largest:
            if not steps.decay:
                largest = self._stable_step(largest)
            return self._unstable(
                "the steps are so large that the mean update is unstable", largest
            )
        if steps.decay > 1 or (steps.decay == 1 and steps.horizon_power):
            self.caution = Caution(
                "the steps have a bounded sum, so the error stops falling. Lower their power"
            )
        elif steps.decay == 1 and 2 * steps.scale * model.contraction <= 1 + 1e-9:
            fault = "the steps are too small for the rate 1/T, since 2gκ ≤ 1"
            self.caution = Caution(fault, "above", 1 / (2 * model.contraction))

    def _stable_step(self, unstable: float) -> float:
        """Return a step that is stable in mean square, or `unstable` if that cannot be found."""
        model = self.model
        if not isinstance(model, LinearModel) or model.wanders:
            return unstable
        try:
            return stable_step(model.stationary_process, unstable, model.budget)
        except Unavailable:
            return unstable

    def check_mean_square(self) -> None:
        model, size = self.model, self.steps.scale
        if not isinstance(model, LinearModel) or self.steps.decay or model.wanders:
            return
        try:
            self.settled = settle(model.stationary_process, size, model.budget)
        except Unavailable:
            return
        if self.settled is None:
            self._unstable("the step is unstable in mean square", self._stable_step(size))

    def find_asymptote(self) -> None:
        model, average = self.model, self.cell.algorithm.average
        if model is None:
            return
        try:
            if model.wanders:
                found = Asymptote(reason="samples move θ among the solutions, so it has no limit.")
            elif model.miss:
                reached = self.steps.decay and self.caution is None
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
        self.exponent, self.constant = found.exponent + 0.0, found.constant
        self.reasons.append(found.reason)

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
            self.other_term = -1.0, variance
            return Asymptote(0.0, bias, reason)
        if bias:
            self.other_term = 0.0, bias
            reason = f"the error ends at a floor of {bias:.3g}, the square of the average's bias."
            self.reasons.append(reason)
        return Asymptote(-1.0, variance, _FIRST_ORDER * (self.settled is None))

    @property
    def _shortening(self) -> int:
        return 2 if self.cell.algorithm.average == "tail" else 1


_FIRST_ORDER = "the constant holds to first order in the step size."
_SCATTERED = (
    "the projection is active at the limit: the step scatters the weights to the ball's edge."
)
