"""The one route to a model: by the theory that a learner states, or else by its derivatives."""

from dataclasses import replace

from jaxgtd.errors import Unavailable
from jaxgtd.experiments.base import Exact
from jaxgtd.experiments.linearising.differentiated import differentiated_update
from jaxgtd.theory.predictions.linear_model import LinearModel
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.schedules import Timescales
from jaxgtd.theory.solutions.solution import Solution
from jaxgtd.theory.work import Budget


def linearise(exact: Exact, timescales: Timescales, budget: Budget, differentiate: bool) -> Model:
    """Return a learner near its limit. Without `differentiate`, it must state its theory."""
    sampling = exact.experiment.sampling
    if exact.task.fixed_point is not None:
        raise Unavailable("the error is measured from a given fixed_point, not from the limit.")
    exact.check_predictable(timescales)
    if sampling.replay or not sampling.is_known:
        cause = "replay" if sampling.replay else sampling.kind
        raise Unavailable(f"with {cause} the samples are not a small Markov chain.")
    solution = exact.fixed_points().solutions[0]
    update = exact.stated_update(timescales, budget)
    if update is None:
        if not differentiate:
            raise Unavailable(f"{exact.algorithm.name} states no sample_matrices.")
        update = differentiated_update(exact.experiment, exact.samples(), solution, budget)
    update = replace(update, no_curve=exact.no_curve or update.no_curve)
    kind = Model if update.linear is None else LinearModel
    return kind(update, solution if isinstance(solution, Solution) else None, budget)
