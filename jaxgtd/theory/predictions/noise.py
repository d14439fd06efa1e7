"""The noise of updates at their limit, and its long-run covariance Γ."""

import numpy as np
from scipy import sparse

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.chains.resolvents import resolve
from jaxgtd.theory.chains.streams import (
    SampleStream,
    covariance_cost,
    long_run,
    recurring_edges,
    require_noise,
)
from jaxgtd.theory.solutions.solution import Solution
from jaxgtd.theory.work import PRODUCT, Budget
from jaxgtd.typing import Floats

COVARIANCE = "the noise's covariance"
_ROUNDING = 1e-10


def above_rounding(errors: Floats, *sizes: Floats) -> bool:
    """Say whether `errors` are more than the rounding of numbers as large as `sizes`."""
    return bool(np.abs(errors).max() > _ROUNDING * max(np.abs(size).max() for size in sizes))


def stream_covariance(stream: SampleStream, updates: Floats, budget: Budget) -> Floats:
    """Return Γ, given each sample's update."""
    count, size = updates.shape
    budget.spend(covariance_cost(count, stream.nodes, size), COVARIANCE, updates.size)
    stream, kept = stream.recurring()
    return long_run(stream, updates[kept])


def state_covariance(
    chain: Chain, independent: bool, hold: float, updates: Floats, budget: Budget
) -> Floats:
    """Return Γ where a sample is a state. Such chains are often dense, so no edge is listed."""
    states = chain.recurrent
    distribution, ahead = chain.stationary[states], updates
    if not independent:
        budget.spend(PRODUCT * states.size**3, COVARIANCE)
        ahead = np.linalg.solve(np.eye(states.size) - chain.matrix(states) + distribution, updates)
    half = (distribution[:, None] * updates).T @ (ahead / (1 - hold) - updates / 2)
    return require_noise(half + half.T, float(distribution @ (updates**2).sum(axis=1)))


def td_errors(chain: Chain, solution: Solution, trace_decay: float) -> Floats | None:
    """Return δ at the fixed point on each edge, or None if no edge that recurs has any."""
    problem, edges = chain.problem, chain.problem.edges
    values = solution.predictions(solution.fixed_point)
    errors = edges.reward + problem.edge_discounts * values[edges.next_state] - values[edges.state]
    # Without a trace, an error where the features are 0 moves nothing.
    moving = (np.count_nonzero(problem.features, axis=1)[edges.state] > 0) | bool(trace_decay)
    drawn = (problem.edge_ratios * errors * moving)[chain.edge_distribution > 0]
    return errors if above_rounding(drawn, values, edges.reward) else None


def td_covariance(
    chain: Chain, errors: Floats, independent: bool, hold: float, trace_decay: float, budget: Budget
) -> Floats:
    """Return Γ of TD(λ), whose noise is δ times the trace, given each edge's δ."""
    problem = chain.problem
    count, size = errors.size, problem.features.shape[1]
    cost = covariance_cost(count, 1 if independent else problem.states, size)
    budget.spend(cost * (5 if trace_decay else 1), COVARIANCE, count * size)
    stream, edge = recurring_edges(chain, independent, hold)
    errors, ratios = errors[edge], problem.edge_ratios[edge]
    features = problem.features[problem.edges.state[edge]]
    if not trace_decay:
        return long_run(stream, (ratios * errors)[:, None] * features)

    # A sample's trace is e = ρ (z + φ), where z is the last one's trace times its `carried`.
    carried, nodes = trace_decay * problem.edge_discounts[edge], stream.nodes
    # Nothing survives a restart.
    source, target = stream.source, np.minimum(stream.target, nodes - 1)

    def moves(factors: Floats) -> sparse.csr_array:
        return sparse.csr_array((stream.chance * factors, (source, target)), (nodes, nodes))

    def by_source(values: Floats) -> Floats:
        return np.bincount(source, stream.chance * values, nodes)

    once, twice = moves(ratios * carried), moves((ratios * carried) ** 2)
    if not resolve(twice, np.ones(nodes)).min() >= 1 - 1e-9:
        raise Unavailable("the ratios make the trace's variance infinite. Lower trace_decay.")
    inflow = stream.arrivals @ ((stream.distribution * ratios * carried)[:, None] * features)
    past = stream.chance[:, None] * resolve(once.T, inflow[:-1])[source]  # E[z; sample]
    weighted = stream.distribution[:, None] * features
    # Each unit of a trace goes on to earn this much δ. So ε sums over time as η = e·returns does,
    # but for the mean part of later traces, which depends on the state alone.
    later = resolve(once, by_source(ratios * errors))
    returns = errors + carried * later[target]
    own = ratios**2 * errors * (returns - errors / 2)
    # Σ own·E[(z + φ)(z + φ)ᵀ; sample], with E[zzᵀ] unrolled into the samples that made z.
    own = own + (ratios * carried) ** 2 * resolve(twice, by_source(own))[target]
    half = features.T @ (own[:, None] * (weighted + past)) + (own[:, None] * past).T @ features
    # E[ε | sample]
    noise = (ratios * errors)[:, None] * (weighted + past) / stream.distribution[:, None]
    half += stream.lagged_noise_sums(noise).T @ (later[source, None] * features)
    return require_noise(half + half.T, stream.distribution @ (noise**2).sum(axis=1))
