"""The model of a linear learner that states its own matrices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgtd.algorithms.protocols import TDMoments
from jaxgtd.errors import InputError, Unavailable, is_ours, users_code
from jaxgtd.experiments.base import Timescales
from jaxgtd.experiments.linear_values import LinearValues
from jaxgtd.kernels import Transition
from jaxgtd.theory.chains.streams import SampleStream, covariance_cost, edge_stream, long_run
from jaxgtd.theory.predictions import timescales as two_timescales
from jaxgtd.theory.predictions.linear_model import LinearModel, Samples
from jaxgtd.theory.predictions.models import COVARIANCE, FixedPointModel, Model, above_rounding
from jaxgtd.theory.predictions.td_noise import td_covariance, td_errors
from jaxgtd.theory.schedules import Steps
from jaxgtd.theory.solutions.solution import RANK_TOLERANCE
from jaxgtd.theory.work import CALL, PRODUCT, Budget
from jaxgtd.typing import Floats, Ints

Noise = Callable[[], Floats] | None


def distinct_samples(experiment: LinearValues) -> tuple[SampleStream, Transition]:
    """Return the stream of distinct samples, and their transitions with a row for each."""
    chain, sampling = experiment.chain(), experiment.sampling
    problem, edges = chain.problem, chain.problem.edges
    stream, kept = edge_stream(chain, sampling.independent, sampling.hold)
    columns = edges.state, edges.next_state, edges.reward, problem.edge_ratios
    stream, first = stream.merged(np.column_stack(columns)[kept])
    chosen: Ints = kept[first]
    here, there = problem.features[edges.state[chosen]], problem.features[edges.next_state[chosen]]
    numbers: Any = edges.reward[chosen], problem.edge_discounts[chosen], problem.edge_ratios[chosen]
    return stream, Transition(here, numbers[0], numbers[1], there, numbers[2])


def _samples(experiment: LinearValues, learner: Any, size: int, budget: Budget) -> Samples:
    count, least = experiment.finite().edges.state.size, experiment.features
    # The matrices are kept, so their price is high enough to bound the memory too.
    cost = 600 * CALL + count * (40 * CALL + 500 * size**2 + 15 * PRODUCT * size**3)
    budget.spend(cost, "a matrix for each sample", count * size**2)
    stream, transitions = distinct_samples(experiment)
    name = f"{experiment.algorithm.name}.sample_matrices"
    with users_code(name, not is_ours(learner)):
        pairs = [
            learner.sample_matrices(Transition(*row))
            for row in zip(*map(np.asarray, transitions), strict=True)
        ]
        matrices, offsets = (np.array(part, float) for part in zip(*pairs, strict=True))
    size = offsets.shape[-1]
    if offsets.ndim != 2 or matrices.shape[1:] != (size, size) or size < least:
        raise InputError(
            f"{name} returned shapes {list(matrices.shape[1:])} and {list(offsets.shape[1:])}, "
            f"but they must be [n, n] and [n], with n at least {least}."
        )
    if not (np.isfinite(matrices).all() and np.isfinite(offsets).all()):
        raise InputError(f"{name} returned NaN or an infinity.")
    samples = Samples(stream, {1: (matrices, offsets)})
    return samples.with_midpoint() if experiment.traits.extragradient else samples


def sample_noise(stream: SampleStream, updates: Floats, budget: Budget) -> Callable[[], Floats]:
    """Return what makes Γ, given each sample's update at the limit."""

    def noise() -> Floats:
        count, size = updates.shape
        budget.spend(covariance_cost(count, stream.nodes, size), COVARIANCE, updates.size)
        kept = np.flatnonzero(stream.distribution)
        return long_run(stream.only(kept), updates[kept])

    return noise


def _from_moments(
    experiment: LinearValues, learner: Any, budget: Budget
) -> tuple[Floats, Floats, Floats, Noise]:
    """Return A, the inputs, z* and the noise, with no sum over samples."""
    solution, chain, sampling = experiment.solution, experiment.chain(), experiment.sampling
    a, c = solution.A, solution.C
    with users_code(f"{experiment.algorithm.name}.linear_form", not is_ours(learner)):
        matrix, _ = learner.linear_form(TDMoments(a, solution.b, c, c))
        # At the limit h is 0, so the learner's noise is a fixed multiple of TD's in each block.
        ones = np.ones((1, 1))
        lift = np.kron(
            learner.linear_form(TDMoments(ones, ones[0], ones, ones))[1][:, None], np.eye(len(a))
        )
    limit = np.pad(solution.fixed_point, (0, len(matrix) - len(a)))
    if (errors := td_errors(chain, solution, experiment.traits.trace_decay)) is None:
        return matrix, (lift @ c).T, limit, None
    settings = sampling.independent, sampling.hold, experiment.traits.trace_decay
    return (
        matrix,
        (lift @ c).T,
        limit,
        lambda: lift @ td_covariance(chain, errors, *settings, budget) @ lift.T,
    )


def _from_samples(samples: Samples, budget: Budget) -> tuple[Floats, Floats, Floats, Noise]:
    stream, (matrices, offsets) = samples.stream, samples.updates[1]
    matrix, seen = np.tensordot(stream.distribution, matrices, 1), stream.distribution > 0
    limit = np.linalg.lstsq(matrix, stream.distribution @ offsets, rcond=RANK_TOLERANCE)[0]
    updates = offsets - matrices @ limit
    noisy = above_rounding(updates[seen], offsets, matrices @ limit)
    noise = sample_noise(stream, updates, budget) if noisy else None
    return matrix, np.vstack([offsets[seen], limit]), limit, noise


def model(experiment: LinearValues, timescales: Timescales, budget: Budget) -> Model:
    learner, traits, size = experiment.learner, experiment.traits, experiment.features
    solution, (first, second) = experiment.solvable(), timescales
    if second is not None:
        if traits.step_ratio is None:
            raise Unavailable("sample_matrices cannot describe a second_step_size.")
        ratio = second.scale / first.scale if first[1:] == second[1:] else 1.0
        learner = dataclasses.replace(learner, second_step_size=None, step_ratio=ratio)
    guess = size * (2 if traits.has_auxiliary else 1)
    samples = functools.cache(lambda: _samples(experiment, learner, guess, budget))
    if traits.states_theory == "linear_form":
        matrix, inputs, limit, noise = _from_moments(experiment, learner, budget)
    elif traits.trace_decay:
        raise Unavailable("with a trace, an update depends on more than one sample's matrices.")
    else:
        matrix, inputs, limit, noise = _from_samples(samples(), budget)
    if second is not None and first[1:] != second[1:]:
        return _two_timescales(experiment, matrix, limit, noise, first, second, budget)
    parts = matrix, inputs, limit, noise, solution, budget
    if traits.trace_decay:
        traced = FixedPointModel(*parts)
        traced.first_order, traced.no_curve = (
            False,
            "a trace multiplies the weights, so its moments do not close.",
        )
        return traced
    origin = np.pad(experiment.initial_weights, (0, limit.size - size))
    return linear_model(experiment, parts, samples, origin, limit)


def _unbiased(experiment: LinearValues) -> bool:
    """Say whether a linear update leaves no bias: its samples are independent, and used once."""
    sampling = experiment.sampling
    return sampling.independent and not sampling.hold and not experiment.traits.extragradient


def linear_model(
    experiment: LinearValues,
    parts: Any,
    samples: Callable[[], Samples],
    origin: Floats,
    state_limit: Floats,
) -> LinearModel:
    sampling, traits = experiment.sampling, experiment.traits
    found = LinearModel(
        *parts,
        samples=samples,
        origin=origin,
        state_limit=state_limit,
        projects=traits.radius is not None,
    )
    found.extragradient = traits.extragradient
    found.unbiased = _unbiased(experiment)
    found.nodes = 1 if sampling.independent else experiment.chain().recurrent.size
    return found


def _two_timescales(
    experiment: LinearValues,
    matrix: Floats,
    limit: Floats,
    noise: Noise,
    first: Steps,
    second: Steps,
    budget: Budget,
) -> Model:
    """Return the weights' own recursion, when the second vector's steps fall at another power."""
    size, solution = experiment.features, experiment.solution
    if first.horizon_power or second.horizon_power or not (first.converge and second.converge):
        raise Unavailable("two timescales are covered only for powers of t between 0 and 1.")
    if noise is None:
        raise Unavailable("there is no noise at the fixed point, so the start sets the error.")
    weights_rows = np.arange(len(matrix))[:, None] < size
    if second.power < first.power:
        if not _unbiased(experiment) and 2 * second.power <= first.power:
            raise Unavailable(
                "the second steps fall so slowly that their bias outlasts the weights' own noise, "
                "and that bias is not known."
            )
        slow = matrix * weights_rows
        parts = two_timescales.split(matrix - slow, size)
        reduced, mixed = (
            parts.matrix(slow),
            parts.left * weights_rows.T + parts.fast_noise_map(slow) * ~weights_rows.T,
        )
    else:
        if experiment.algorithm.average != "none":
            raise Unavailable("an average is not covered when the weights take the larger steps.")
        reduced, mixed = matrix[:size, :size], np.eye(size, len(matrix))
        rest = (
            matrix[size:, size:]
            - matrix[size:, :size] @ np.linalg.pinv(reduced) @ matrix[:size, size:]
        )
        rates = [np.linalg.eigvals(each).real.min() for each in (reduced, rest)]
        if min(rates) <= 0 or (second.power == 1 and 2 * second.scale * rates[1] <= first.power):
            raise Unavailable(
                "the weights take the larger steps, and they or the second vector do not settle "
                "fast enough for that."
            )
    limit = np.pad(limit[:size], (0, len(reduced) - size))
    found = FixedPointModel(
        reduced, mixed.T, limit, lambda: mixed @ noise() @ mixed.T, solution, budget
    )
    found.first_order, found.no_curve = False, "the two schedules have different powers."
    found.faster_decay = min(first.power, second.power)
    found.unbiased = _unbiased(experiment)
    return found
