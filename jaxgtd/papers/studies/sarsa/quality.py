"""Claim 8, the paper's open question: how good is the policy that SARSA converges to?"""

from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxgtd.analysis.plots.styles import COLOURS
from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import Judgement
from jaxgtd.papers.studies.sarsa import exact, judging
from jaxgtd.papers.studies.study import MEASURED, Finding, Study
from jaxgtd.problems.finite import FiniteProblem

_TITLES = {"ring": "the ring", "garnet": "a Garnet problem with 3 random features"}


class Valuer:
    """Exact values of policies on a small discounted problem, from its initial distribution."""

    def __init__(self, problem: FiniteProblem) -> None:
        edges, self.initial = problem.edges, problem.initial
        self.rewards = np.zeros(problem.behaviour.shape)
        self.moves = np.zeros((*self.rewards.shape, problem.states))
        np.add.at(self.rewards, edges[:2], edges.probability * edges.reward)
        np.add.at(self.moves, edges[:3], edges.probability * problem.edge_discounts)
        self.uniform = float(self(np.full(self.rewards.shape, 1 / problem.actions)))
        values = self._values(np.full(self.rewards.shape, 1 / problem.actions))
        while True:  # policy iteration, which improves some state's value until it is done
            best = (self.rewards + self.moves @ values).argmax(axis=1)
            values, before = self._values(np.eye(problem.actions)[best]), values
            if (values <= before + 1e-12 * np.abs(values).max()).all():
                break
        self.optimal = float(values @ self.initial)

    def _values(self, policies: np.ndarray) -> np.ndarray:
        moves = np.einsum("...sa,san->...sn", policies, self.moves)
        rewards = np.sum(policies * self.rewards, axis=-1, keepdims=True)
        return np.linalg.solve(np.eye(self.initial.size) - moves, rewards)[..., 0]

    def __call__(self, policies: np.ndarray) -> np.ndarray:
        return self._values(policies) @ self.initial

    def share(self, policies: np.ndarray) -> np.ndarray:
        """Return 0 for the uniform policy's value, and 1 for the optimal one's."""
        return (self(policies) - self.uniform) / (self.optimal - self.uniform)


class Shares(NamedTuple):
    inverse_temperature: float
    limits: np.ndarray  # of each stable fixed point
    runs: tuple[float, float, float]  # the mean over the runs' last policies, with its interval


def _shares(problem: FiniteProblem, beta: float, weights: xr.DataArray, valuer: Valuer) -> Shares:
    theory, size = exact.softmax_sarsa(problem, beta), problem.feature_count(control=True)
    last = weights.sel(inverse_temperature=beta).isel(step=-1).values[:, :size]
    runs = valuer.share(np.array([theory.policy(row)[0] for row in last]))
    limits = [valuer.share(root.chain.policy) for root in theory.roots if root.stable]
    return Shares(beta, np.sort(limits), judging.mean_of(xr.DataArray(runs)))


def _judgement(valuer: Valuer, rows: list[Shares]) -> Judgement:
    details = [
        f"The uniform policy is worth {valuer.uniform:.4g}, and the best {valuer.optimal:.4g}."
    ]
    for beta, limits, runs in rows:
        listed = ", ".join(f"{share:.3g}" for share in limits) or "none found"
        details.append(f"Inverse temperature {beta:g}: limits {listed}; runs {runs[0]:.3g}.")
    best = float(max(rows[-1].limits, default=np.nan))
    return Judgement(MEASURED, best, (best, best), tuple(details))


def check_quality(study: Study) -> list[Finding]:
    weights, cases = study.run("quality").weights, study.sweep("quality")["cases"]
    figure, axes = figures.panels(2)
    judged = []
    for ax, (case, title) in zip(axes, _TITLES.items(), strict=True):
        problem = exact.finite_problem(cases[case]["problem"])
        valuer, own = Valuer(problem), weights.sel(case=case)
        rows = [_shares(problem, beta, own, valuer) for beta in own["inverse_temperature"].values]
        betas, limits, runs = zip(*rows, strict=True)
        figures.band(ax, betas, np.transpose(runs), COLOURS[0], label="the runs' last policies")
        x, y = np.repeat(betas, [*map(len, limits)]), np.concatenate(limits)
        ax.plot(x, y, "o", color="black", fillstyle="none", label="stable fixed points, exact")
        ax.axhline(1, color="0.4", linestyle="--", linewidth=1, label="optimal")
        y_label = "value, from uniform (0) to optimal (1)"
        figures.frame(ax, f"On {title}", "inverse temperature", y_label, "x", "center left")
        judged.append((title, _judgement(valuer, rows)))
    name = study.save(figure, "quality")
    return [
        judgement.finding(
            f"sarsa-8{letter}",
            claim=f"How good the limiting policy is on {title}.",
            criterion="None: the paper leaves this open. A value is shown as its share of the way"
            " from the uniform policy's to the optimal one's.",
            quantity="best stable limit's share at inverse temperature 100",
            expected=MEASURED,
            figure=name,
            sweeps=("quality",),
        )
        for letter, (title, judgement) in zip("ab", judged, strict=True)
    ]
