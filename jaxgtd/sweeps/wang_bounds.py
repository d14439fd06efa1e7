"""The bounds of Wang et al. (2017), for a sweep's cells."""

import math
from functools import partial

import jax
import numpy as np

from jaxgtd.algorithms.gda import GDA
from jaxgtd.algorithms.gtd import GTD
from jaxgtd.algorithms.gtd2 import GTD2
from jaxgtd.errors import Unavailable, users_code
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import Ball, SaddleProblem
from jaxgtd.sweeps.bound_table import Bound, Evaluated
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.exact import Exact
from jaxgtd.theory import gtd_bounds, gtd_constants, step_sums
from jaxgtd.theory.gtd_constants import Constants
from jaxgtd.theory.mixing import Mixing
from jaxgtd.theory.saddle import project
from jaxgtd.theory.solution import RANK_TOLERANCE
from jaxgtd.theory.step_sums import StepSums


def _sums(cell: Cell, exact: Exact, steps: Floats) -> StepSums:
    """Return the sums of the step sizes, if the learner is one that the paper is about."""
    if type(cell.learner) not in (GTD, GTD2, GDA):
        raise Unavailable(f"it is for gtd, gtd2 and gda, not {type(cell.learner).__name__}.")
    size = cell.step_size

    def own(t: np.ndarray) -> Floats:
        with jax.enable_x64(True), users_code("the schedule"):
            return np.asarray(jax.vmap(size)(t.astype(np.int32)), float)  # type: ignore[arg-type]

    def compute() -> StepSums:
        if size.schedule is None:
            return step_sums.power_law(size.scale, size.power, size.offset, steps)
        return step_sums.summed(own, steps)

    return exact.once(("step sums", id(size), steps.tobytes()), compute)


def _check_method(cell: Cell, sums: StepSums) -> None:
    """Refuse all but the paper's Algorithm 1."""
    learner, size = cell.learner, cell.step_size
    constant = size.power == 0 and size.schedule is None
    if cell.algorithm.average not in ("weighted", "uniform" if constant else None):
        raise Unavailable('it is for the step-weighted average: set average = "weighted".')
    if sums.grows:
        raise Unavailable("Assumption 2 needs step sizes that never grow.")
    if isinstance(learner, GDA):
        return
    if learner.step_ratio != 1 or learner.second_step_size is not None:
        raise Unavailable("both weight vectors must take the same step size.")
    if learner.optimizer is not None:
        raise Unavailable("it is for plain gradient steps, with no optimizer.")


def _constants(cell: Cell, exact: Exact) -> Constants:
    """Return D, L₁ and L₂, if the problem and the start meet Assumptions 1 and 3."""
    problem, start, radius = cell.problem, cell.initial_weights, cell.algorithm.radius
    if isinstance(problem, SaddleProblem):
        saddle = exact.limits(cell).solutions[0]
        with users_code("the objective"):
            found = exact.once(("wang", saddle), lambda: gtd_constants.saddle_constants(saddle))
        inside = saddle.projected(start)
    elif not isinstance(problem, FiniteProblem):
        raise Unavailable("its constants need every sample, so a finite problem.")
    elif radius is None:
        raise Unavailable("Assumption 1 needs bounded weights: set the algorithm's radius.")
    else:
        chain, solution, gtd2 = (
            exact.chain(problem),
            exact.solution(cell),
            type(cell.learner) is GTD2,
        )
        for name, matrix in (("A", solution.A), ("C", solution.C)):
            if np.linalg.matrix_rank(matrix, rtol=RANK_TOLERANCE) < len(matrix):
                raise Unavailable(
                    f"Assumption 3 needs A and C non-singular, but {name} is singular."
                )
        key = "wang", solution, radius, gtd2
        found = exact.once(key, lambda: gtd_constants.gtd_constants(chain, solution, radius, gtd2))
        inside = project(start, Ball(radius))
    if not np.allclose(inside, start, rtol=1e-9, atol=0):
        raise Unavailable("Assumption 1 needs the initial weights to lie within their domain.")
    return found


def _mixing(cell: Cell, exact: Exact) -> Mixing:
    if cell.sampling.replay:
        raise Unavailable("Assumption 7 needs the mixing time, which is not known under replay.")
    mixing = exact.mixing(cell)
    if mixing.period > 1:
        raise Unavailable(
            f"Assumption 7 needs a finite mixing time, but the chain has period {mixing.period}."
        )
    return mixing


def _gap(cell: Cell, exact: Exact, steps: Floats, delta: float, *, mean: bool) -> Evaluated:
    _check_method(cell, sums := _sums(cell, exact, steps))
    constants, mixing = _constants(cell, exact), _mixing(cell, exact)
    # The paper counts independent samples as τ = 0, which Theorem 1's logarithm cannot take.
    independent = mean and mixing.independent and not mixing.hold
    pairs = [(0, 0.0)] if independent else mixing.distances()
    best = gtd_bounds.best_gap_bound(constants, sums, pairs, None if mean else delta)
    if np.isnan(best.values).all():
        raise Unavailable("it needs τ ≤ T/2, so at least 2 steps.")
    numbers = {"D": constants.D, "L1": constants.L1, "L2": constants.L2}
    if not isinstance(cell.problem, SaddleProblem):
        m = cell.learner.auxiliary_matrix(exact.solution(cell).C)
        printed = gtd_constants.proposition_1(mixing.chain, constants.D, m)
        numbers |= dict(zip(("proposition_1_L1", "proposition_1_L2"), printed, strict=True))
    chosen = {"tau": best.tau, "eta": best.eta}
    return Evaluated(best.values, constants.largest_gap, {**numbers, **chosen})


def _error(cell: Cell, exact: Exact, steps: Floats, delta: float, *, mean: bool) -> Evaluated:
    _check_method(cell, sums := _sums(cell, exact, steps))
    if isinstance(cell.problem, SaddleProblem):
        raise Unavailable("Theorem 2 is about value functions, which a saddle problem lacks.")
    _constants(cell, exact)
    chain, solution, radius = _mixing(cell, exact).chain, exact.solution(cell), cell.learner.radius
    if (norm := float(np.linalg.norm(solution.fixed_point))) > radius:
        raise Unavailable(f"it needs the fixed point in the ball: raise radius to {norm:.3g}.")
    if math.isinf(tau := exact.mixing_time(cell)):
        raise Unavailable("Assumption 7 needs a finite mixing time.")
    m = cell.learner.auxiliary_matrix(solution.C)
    of = gtd_bounds.spectra(solution, m, gtd_constants.largest_entry(chain))
    on_policy = np.allclose(chain.problem.target[chain.reachable], chain.policy[chain.reachable])
    values = gtd_bounds.error_order(of, sums, tau, on_policy, None if mean else delta)
    largest = math.sqrt(of.lambda_C) * (radius + norm)
    return Evaluated(values, largest, {**of._asdict(), "tau": tau})


def _order(cell: Cell, exact: Exact, steps: Floats, delta: float, *, name: str) -> Evaluated:
    return Evaluated(getattr(_sums(cell, exact, steps), name), math.inf, {})


BOUNDS: dict[str, Bound] = {
    "wang_lemma_1": Bound("gap", "Lemma 1", partial(_gap, mean=True)),
    "wang_theorem_1": Bound("gap", "Theorem 1, δ = {delta}", partial(_gap, mean=False)),
    "wang_theorem_2": Bound("estimation_error", "Theorem 2's order", partial(_error, mean=True)),
    "wang_theorem_2_quantile": Bound(
        "estimation_error", "Theorem 2's order, δ = {delta}", partial(_error, mean=False)
    ),
    "wang_o1": Bound("gap", "the order o₁", partial(_order, name="o1")),
    "wang_o2": Bound("gap", "the order o₂", partial(_order, name="o2")),
}
