"""The bounds of Wang et al. (2017), for a sweep's cells."""

import math
from functools import partial
from typing import cast

import jax
import numpy as np

from jaxgtd.errors import Unavailable, users_code
from jaxgtd.experiments.base import Experiment
from jaxgtd.experiments.exact_values import ExactEvaluation
from jaxgtd.experiments.parts import shared_by
from jaxgtd.experiments.saddle import ExactSaddle
from jaxgtd.papers.theorems import wang_constants, wang_formulas
from jaxgtd.papers.theorems.bound_table import Bound, Evaluated
from jaxgtd.papers.theorems.wang_constants import Constants
from jaxgtd.problems import Ball, FiniteProblem
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.theory.chains.mixing import Mixing
from jaxgtd.theory.schedules import StepSums, summed
from jaxgtd.theory.solutions.saddle import project
from jaxgtd.theory.solutions.solution import Game
from jaxgtd.typing import Floats


def _sums(cell: Cell, steps: Floats) -> StepSums:
    """Return the sums of the step sizes, if the learner is one that the paper is about."""
    experiment, size = cell.experiment, cell.step_size
    if experiment.traits.theory.method not in ("gtd", "gtd2", "gda"):
        raise Unavailable(f"it is for gtd, gtd2 and gda, not {experiment.algorithm.name}.")

    def own(t: np.ndarray) -> Floats:
        with jax.enable_x64(True), users_code("the schedule"):
            return np.asarray(jax.vmap(size)(t.astype(np.int32)), float)

    def compute() -> StepSums:
        if size.schedule is None:
            return size.power_law.sums(steps)
        return summed(own, steps)

    key = StepSums, cell if size.schedule else size, steps.tobytes()
    return experiment.shared.once(key, compute)


def _check_method(cell: Cell, sums: StepSums) -> None:
    """Refuse all but the paper's Algorithm 1."""
    traits, size = cell.experiment.traits, cell.step_size
    constant = size.power == 0 and size.schedule is None
    if cell.experiment.algorithm.average not in ("weighted", "uniform" if constant else None):
        raise Unavailable('it is for the step-weighted average: set average = "weighted".')
    if sums.grows:
        raise Unavailable("Assumption 2 needs step sizes that never grow.")
    if traits.step_ratio not in (None, 1) or traits.second_step_size is not None:
        raise Unavailable("both weight vectors must take the same step size.")
    if traits.optimizer is not None:
        raise Unavailable("it is for plain gradient steps, with no optimizer.")


@shared_by(lambda each: (each.task, each.algorithm))
def _constants(experiment: Experiment) -> tuple[Constants, dict[str, float]]:
    """Return the paper's constants if their assumptions hold, and Proposition 1's as printed."""
    exact, start, radius = experiment.exact, experiment.initial_weights, experiment.traits.radius
    method = experiment.traits.theory.method
    if isinstance(exact, ExactSaddle) and method == "gda":
        with exact.running_objective():
            found = experiment.shared.once(
                (Constants, experiment.task),
                lambda: wang_constants.saddle_constants(exact.solution()),
            )
        wang_constants.check_start(start, exact.solution().projected(start))
        return found, {}
    if not isinstance(exact, ExactEvaluation):
        raise Unavailable(f"it is for gtd, gtd2 and gda, not {experiment.algorithm.name}.")
    if not isinstance(experiment.task.problem, FiniteProblem):
        raise Unavailable("its constants need every sample, so a finite problem.")
    if radius is None:
        raise Unavailable("Assumption 1 needs bounded weights: set the algorithm's radius.")
    if exact.solution.free_count:
        raise Unavailable("Assumption 3 needs A and C non-singular, but A is singular.")
    game = cast(Game, exact.game("gap", exact.solution))
    wang_constants.check_start(start, project(start, Ball(radius)))
    found = wang_constants.gtd_constants(exact.chain(), exact.solution, radius, method == "gtd2")
    first, second = wang_constants.proposition_1(exact.chain(), found.D, game.M)
    return found, {"proposition_1_L1": first, "proposition_1_L2": second}


def _mixing(cell: Cell) -> Mixing:
    if cell.experiment.sampling.replay:
        raise Unavailable("Assumption 7 needs the mixing time, which is not known under replay.")
    mixing = cell.experiment.exact.mixing(cell.experiment.sampling)
    if mixing.period > 1:
        raise Unavailable(
            f"Assumption 7 needs a finite mixing time, but the chain has period {mixing.period}."
        )
    return mixing


def _gap(cell: Cell, steps: Floats, delta: float, *, mean: bool) -> Evaluated:
    _check_method(cell, sums := _sums(cell, steps))
    (constants, printed), mixing = _constants(cell.experiment), _mixing(cell)
    # The paper counts independent samples as τ = 0, which Theorem 1's logarithm cannot take.
    independent = mean and mixing.independent and not mixing.hold
    pairs = [(0, 0.0)] if independent else mixing.distances()
    best = wang_formulas.best_gap_bound(constants, sums, pairs, None if mean else delta)
    if np.isnan(best.values).all():
        raise Unavailable("it needs τ ≤ T/2, so at least 2 steps.")
    numbers = {"D": constants.D, "L1": constants.L1, "L2": constants.L2, **printed}
    chosen = {"tau": best.tau, "eta": best.eta}
    return Evaluated(best.values, constants.largest_gap, numbers | chosen)


def _error(cell: Cell, steps: Floats, delta: float, *, mean: bool) -> Evaluated:
    _check_method(cell, sums := _sums(cell, steps))
    experiment = cell.experiment
    try:
        [solution] = experiment.exact.references("estimation_error")
    except Unavailable as reason:
        raise Unavailable(f"Theorem 2 is about value functions: {reason}") from None
    _constants(experiment)
    mixing, game = _mixing(cell), experiment.exact.game("gap", solution)
    assert isinstance(game, Game) and game.radius is not None
    solution = game.solution
    if (norm := float(np.linalg.norm(solution.fixed_point))) > game.radius:
        raise Unavailable(f"it needs the fixed point in the ball: raise radius to {norm:.3g}.")
    if math.isinf(tau := mixing.usual_time):
        raise Unavailable("Assumption 7 needs a finite mixing time.")
    chain = mixing.chain
    of = wang_formulas.spectra(solution, game.M, wang_constants.largest_entry(chain))
    on_policy = np.allclose(chain.problem.target[chain.reachable], chain.policy[chain.reachable])
    values = wang_formulas.error_order(of, sums, tau, on_policy, None if mean else delta)
    largest = math.sqrt(of.lambda_C) * (game.radius + norm)
    return Evaluated(values, largest, {**of._asdict(), "tau": tau})


def _order(cell: Cell, steps: Floats, delta: float, *, first: bool) -> Evaluated:
    sums = _sums(cell, steps)
    return Evaluated(sums.o1 if first else sums.o2, math.inf, {})


BOUNDS: dict[str, Bound] = {
    "wang_lemma_1": Bound("gap", "Lemma 1", partial(_gap, mean=True)),
    "wang_theorem_1": Bound("gap", "Theorem 1, δ = {delta}", partial(_gap, mean=False)),
    "wang_theorem_2": Bound("estimation_error", "Theorem 2's order", partial(_error, mean=True)),
    "wang_theorem_2_quantile": Bound(
        "estimation_error", "Theorem 2's order, δ = {delta}", partial(_error, mean=False)
    ),
    "wang_o1": Bound("gap", "the order o₁", partial(_order, first=True)),
    "wang_o2": Bound("gap", "the order o₂", partial(_order, first=False)),
}
