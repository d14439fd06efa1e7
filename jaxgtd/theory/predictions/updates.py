"""A learner's update near its limit. A learner's theory or its derivatives make one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.streams import (
    SampleStream,
    covariance_cost,
    long_run,
    pair_stream,
    recurring_edges,
)
from jaxgtd.theory.predictions.noise import COVARIANCE, above_rounding
from jaxgtd.theory.solutions.control import Root
from jaxgtd.theory.work import Budget
from jaxgtd.typing import Floats

STATED, DIFFERENTIATED = "stated theory", "derivatives of the update"
ESTIMATED = "estimated by simulating the step"


class SampleMatrices(NamedTuple):
    """Sample i moves z by Σₖ αᵏ (b̂ − Âz), where `updates` maps each power k to all Â and b̂."""

    stream: SampleStream
    updates: dict[int, tuple[Floats, Floats]]

    def about(self, centre: Floats) -> dict[int, tuple[Floats, Floats]]:
        """Return the updates of z − centre."""
        return {k: (a, b - a @ centre) for k, (a, b) in self.updates.items()}

    def recurring(self) -> "SampleMatrices":
        """Return the samples that recur for ever."""
        stream, kept = self.stream.recurring()
        return SampleMatrices(stream, {k: (a[kept], b[kept]) for k, (a, b) in self.updates.items()})

    def with_midpoint(self) -> "SampleMatrices":
        """Return the extragradient step, which takes its direction one step on."""
        a, b = self.updates[1]
        return SampleMatrices(self.stream, {1: (a, b), 2: (-a @ a, -np.einsum("iab,ib->ia", a, b))})


class Linear(NamedTuple):
    """What a linear learner's exact moments are made from. These cover its whole state."""

    samples: Callable[[], SampleMatrices]
    origin: Floats  # the state at the start
    limit: Floats  # z*, followed by any fast variables, such as momentum
    nodes: int  # at least this many states of the chain have moments of their own
    projects: bool  # whether a projection may act on the way
    extragradient: bool = False


# By what share the real update departs from the linear one. It takes [probe, z] offsets from the
# limit, the step size, and the matrix that turns a fault in the mean update into a shift of the
# weights. It returns each probe's shift, and the share in mean square.
Departure = Callable[[Floats, float, Floats], tuple[Floats, float]]


@dataclass(frozen=True, eq=False)
class Update:
    """A step α moves Δ = z − z* by α (ε − AΔ). The coordinates z start with the weights."""

    matrix: Floats  # A
    reachable: Floats  # rows that span what an update can add to z
    limit: Floats  # z*
    noise: Callable[[], Floats] | None  # makes Γ, the long-run covariance of ε; None if ε is 0
    source: str = STATED
    first_order: bool = True  # whether an update is α times a function of z and the sample
    unbiased: bool = False  # whether a constant step is known to leave no bias
    is_affine: bool = True  # whether an update that is unstable here is so everywhere
    faster_decay: float | None = None  # the power at which a faster second vector's steps fall
    departure: Departure | None = None
    linear: Linear | None = None
    no_curve: str = ""  # why there is no exact curve, if there is none


def control_update(root: Root, bootstrap: str, budget: Budget) -> Update:
    """Return SARSA, Expected SARSA or Q-learning. A holds the policy's response to the weights."""
    if root.jacobian is None:
        raise Unavailable("the mean update's matrix is too large for the work limit.")
    chain, size = root.chain, root.weights.size
    problem, edges = chain.problem, chain.problem.edges
    values = problem.action_features @ root.weights
    ahead = values if bootstrap == "sampled" else (root.judged * values).sum(1, keepdims=True)
    # [edge, next action], or [edge, 1] where the next action does not matter.
    errors = (edges.reward - values[edges.state, edges.action])[:, None]
    errors = errors + problem.edge_discounts[:, None] * ahead[edges.next_state]

    def noise() -> Floats:
        cost = covariance_cost(errors.size, problem.states * errors.shape[1], size)
        budget.spend(cost, COVARIANCE, errors.size * size)
        if bootstrap == "sampled":
            stream, edge, action = pair_stream(chain)
        else:
            stream, edge = recurring_edges(chain, independent=False, hold=0.0)
            action = np.zeros_like(edge)
        features = problem.action_features[edges.state[edge], edges.action[edge]]
        return long_run(stream, errors[edge, action, None] * features)

    taken = chain.policy[edges.next_state] > 0 if bootstrap == "sampled" else True
    moving = np.count_nonzero(problem.action_features, axis=2)[edges.state, edges.action, None] > 0
    drawn = (errors * taken * moving)[chain.edge_distribution > 0]
    noisy = above_rounding(drawn, values, edges.reward)
    return Update(-root.jacobian, np.zeros((0, size)), root.weights, noise if noisy else None)
