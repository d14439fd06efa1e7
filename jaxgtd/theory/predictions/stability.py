"""What is wrong with a cell's step sizes, found from the linearised update."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.theory.predictions.asymptotes import safe_scale
from jaxgtd.theory.predictions.linear_model import LinearModel
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.schedules import PowerLaw, Steps


class Caution(NamedTuple):
    """A fault in the steps, with the scale that would mend it, if one is known."""

    fault: str
    side: str = ""  # "above" or "below"
    scale: float = math.nan
    diverges: bool = False

    def __str__(self) -> str:
        if not self.side:
            return f"{self.fault}."
        return f"{self.fault}. A scale {safe_scale(self.side, self.scale)} would mend that."


def _overshoots(model: Model, schedule: PowerLaw, unsafe: float) -> bool:
    """Say whether the steps above `unsafe` stretch the mean's distance over a thousandfold."""
    if schedule.at(0) <= unsafe:
        return False
    with np.errstate(all="ignore"):
        sizes = schedule.at(np.arange(200))
        return not model.growth(sizes[sizes > unsafe]).prod(axis=0).max() <= 1e3


def cautions(
    model: Model, steps: Steps, schedule: PowerLaw, horizon: int, projects: bool
) -> list[Caution]:
    """Return the faults of a run of `horizon` steps, on a model that contracts or diverges."""

    def caution(fault: str, share: float = math.nan, diverges: bool = False) -> Caution:
        """The fault would go if the steps were `share` times as large."""
        if not 0 < share * steps.scale < math.inf:
            return Caution(fault, diverges=diverges)
        return Caution(fault, "above" if share >= 1 else "below", share * steps.scale, diverges)

    if model.contraction < 0:
        return [caution("the mean update is unstable at every step size", diverges=True)]
    if isinstance(model, LinearModel) and not steps.decay and not model.wanders:
        # Where it can be afforded this test is exact, and the one of the mean is not needed.
        with suppress(Unavailable):
            if model.is_stable(steps.scale):
                return []
            share = math.nan
            with suppress(Unavailable):
                share = model.stable_step(steps.scale) / steps.scale
            return [caution("the step is unstable in mean square", share, diverges=True)]
    (safe, unsafe), first, found = model.step_limits(), float(schedule.at(0)), []
    if schedule.at(horizon - 1) > unsafe:
        # A constant step that is stable in the mean may still diverge, so none is advised.
        share = safe / first if steps.decay else math.nan
        return [caution("the step is unstable in the mean", share, diverges=True)]
    if not projects and _overshoots(model, schedule, unsafe):
        fault = "the first steps are unstable, and the error grows over a millionfold"
        found.append(caution(f"{fault} unless the offset is raised", safe / first))
    if steps.decay and not steps.converge:
        fault = "the steps have a bounded sum, so the error stops falling. Lower their power"
        found.append(caution(fault))
    elif steps.decay == 1 and (speed := 2 * steps.scale * model.contraction) <= 1 + 1e-9:
        fault = "the steps are too small for the rate 1/T, since 2gκ ≤ 1"
        found.append(caution(fault, max(1, 1 / speed)))
    return found
