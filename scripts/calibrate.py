"""Measure how often jaxgtd's intervals and assertions are right, on errors with known means.

    python scripts/calibrate.py [--experiments N]

Each experiment is a fresh set of runs of the scalar recursion θ ← θ + α (b − aθ), whose limit is 0
and whose mean squared error is known exactly at every step. The checkpoints of a run are
correlated, and its squared errors are skewed at least as much as χ² with one degree of freedom.
The exit status is 1 if a figure misses its target.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxgtd.analysis import fit_rate, mean_curve
from jaxgtd.testing import assert_matches_prediction, assert_rate

SEEDS = 256
COVERAGE, FALSE_ALARMS, CAUGHT = 0.92, 0.01, 0.99


@dataclass(frozen=True)
class Recursion:
    """Runs with step sizes α = scale / (t + offset)^power, and a mean of a that is 1."""

    scale: float
    power: float
    offset: float
    horizon: int
    start: float = 0.0

    @cached_property
    def steps(self) -> np.ndarray:
        decades = round(np.log10(self.horizon))
        return np.unique(np.geomspace(1, self.horizon, 12 * decades + 1).round().astype(int))

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.scale / (np.arange(self.horizon) + self.offset) ** self.power

    @property
    def exponent(self) -> float:
        return -self.power if self.power < 1 else -min(1.0, 2 * self.scale)

    @property
    def label(self) -> str:
        power = f"^{self.power:g}" * (self.power != 1)
        start = f", from {self.start:g}" * (self.start != 0)
        return f"{type(self).__name__}, {self.scale:g}/(t+{self.offset:g}){power}{start}"


class Gaussian(Recursion):
    """a = 1 and b is standard normal, so that the steps between checkpoints are one exact draw."""

    @cached_property
    def jumps(self) -> list[tuple[float, float]]:
        """The factor on θ and the variance added, from each checkpoint to the next."""
        jumps = []
        for sizes in np.split(self.sizes, self.steps[:-1]):
            later = np.append(np.cumprod(1 - sizes[::-1])[::-1], 1.0)
            jumps.append((later[0], np.sum((sizes * later[1:]) ** 2)))
        return jumps

    @cached_property
    def exact(self) -> np.ndarray:
        error, errors = self.start**2, []
        for size in self.sizes.tolist():
            error = (1 - size) ** 2 * error + size**2
            errors.append(error)
        return np.array(errors)[self.steps - 1]

    def simulate(self, rng: np.random.Generator, runs: int) -> np.ndarray:
        theta, errors = np.full(runs, self.start), []
        for factor, variance in self.jumps:
            theta = factor * theta + np.sqrt(variance) * rng.standard_normal(runs)
            errors.append(theta**2)
        return np.array(errors).T


class Markov(Recursion):
    """(a, b) follows a two-state chain that is in its rare state a fifth of the time."""

    A, B = np.array([0.875, 1.5]), np.array([-0.5, 2.0])
    KERNEL, STATIONARY = np.array([[0.875, 0.125], [0.5, 0.5]]), np.array([0.8, 0.2])

    @cached_property
    def exact(self) -> np.ndarray:
        """The moments of θ on each state of the chain (Hu and Syed, 2019)."""
        chance, errors = self.STATIONARY, []
        first, second = chance * self.start, chance * self.start**2
        for size in self.sizes:
            keep, push = 1 - size * self.A, size * self.B
            second = (keep**2 * second + 2 * keep * push * first + push**2 * chance) @ self.KERNEL
            first = (keep * first + push * chance) @ self.KERNEL
            errors.append(second.sum())
        return np.array(errors)[self.steps - 1]

    def simulate(self, rng: np.random.Generator, runs: int) -> np.ndarray:
        theta, errors = np.full(runs, self.start), []
        rare = rng.random(runs) < self.STATIONARY[1]
        from_common, from_rare = (int(256 * chance) for chance in self.KERNEL[:, 1])
        for sizes in np.split(self.sizes, self.steps[:-1]):
            for size in sizes:
                state = rare.astype(np.intp)
                theta *= (1 - size * self.A).take(state)
                theta += (size * self.B).take(state)
                draws = np.frombuffer(rng.bytes(runs), np.uint8)
                rare = (draws < from_common) | (rare & (draws < from_rare))
            errors.append(theta**2)
        return np.array(errors).T


# Each is fitted over its last three decades. A horizon of 10⁵ has those as its default window.
RECURSIONS = [
    Gaussian(1, 1, 1, 100_000),
    Gaussian(2, 1, 2, 100_000),
    Gaussian(0.8, 1, 1, 100_000),
    Markov(1, 1, 1, 10_000),
    Gaussian(0.4, 1, 1, 100_000, start=3),
    Gaussian(1, 0.8, 1, 100_000),
    Markov(0.6, 0.8, 1, 10_000),
]


def outcome(assertion: Callable[..., None], *arguments: object, **options: object) -> str:
    try:
        assertion(*arguments, **options)
    except AssertionError as error:
        return "inconclusive" if "is inconclusive" in str(error) else "fail"
    return "pass"


def experiments(recursion: Gaussian | Markov, count: int, seeds: int):
    """Yield `count` independent [seed, step] arrays."""
    rng, batch = np.random.default_rng(2017), max(1, 16_384 // seeds)
    for done in range(0, count, batch):
        runs = recursion.simulate(rng, seeds * min(batch, count - done))
        yield from runs.reshape(-1, seeds, len(recursion.steps))


def measure_rates(recursion: Gaussian | Markov, count: int) -> dict[str, float]:
    """Return the share of experiments in which each thing happened."""
    steps, exact, horizon = recursion.steps, recursion.exact, recursion.horizon
    window = None if horizon == 100_000 else (horizon / 1000, horizon)
    events = []
    for errors in experiments(recursion, count, SEEDS):
        fit = fit_rate(errors, steps=steps, window=window)
        inside = (steps >= float(fit["first"])) & (steps <= float(fit["last"]))
        slope = np.polyfit(np.log(steps[inside]), np.log(exact[inside]), 1)[0]
        band = mean_curve(errors[:, -1:], steps=steps[-1:])
        claim = outcome(assert_rate, errors, steps=steps, exponent=-1, window=window)
        events.append(
            {
                "exponent covered": float(fit["low"]) <= slope <= float(fit["high"]),
                "mean covered": band["low"].item() <= exact[-1] <= band["high"].item(),
                "passes as -1": claim == "pass",
                "inconclusive": claim == "inconclusive",
            }
        )
    return {name: float(np.mean([event[name] for event in events])) for name in events[0]}


def measure_band(recursion: Gaussian | Markov, count: int, seeds: int) -> dict[str, float]:
    """Return how the exact curve fares in `assert_matches_prediction`, and one 10% too high."""
    right, wrong = [], []
    for errors in experiments(recursion, count, seeds):
        for factor, outcomes in ((1.0, right), (1.1, wrong)):
            curve = factor * recursion.exact
            outcomes.append(
                outcome(assert_matches_prediction, errors, curve, steps=recursion.steps)
            )
    return {
        "exact fails": right.count("fail") / count,
        "inconclusive": right.count("inconclusive") / count,
        "10% too high fails": wrong.count("fail") / count,
    }


def measure_window(recursion: Gaussian, count: int) -> dict[str, float]:
    """Return how the default window fares when the start still bends the curve after step 100."""
    covered, claims, steps = [], [], recursion.steps
    for errors in experiments(recursion, count, SEEDS):
        fit = fit_rate(errors, steps=steps)
        covered.append(float(fit["low"]) <= recursion.exponent <= float(fit["high"]))
        claims.append(outcome(assert_rate, errors, steps=steps, exponent=-1))
    return {
        "limit covered": float(np.mean(covered)),
        "passes as -1": claims.count("pass") / count,
        "inconclusive": claims.count("inconclusive") / count,
    }


def meets_targets(exponent: float, figures: dict[str, float]) -> bool:
    passed = figures["passes as -1"]
    decided = passed >= 1 - FALSE_ALARMS if exponent == -1 else 1 - passed >= CAUGHT
    return decided and min(figures["exponent covered"], figures["mean covered"]) >= COVERAGE


def show(first: bool, names: dict[str, object], figures: dict[str, float]) -> None:
    """Print a row of a Markdown table, after its heading if it is the first."""
    if first:
        print("\n| " + " | ".join([*names, *figures]) + " |")
        print("|---" * (len(names) + len(figures)) + "|")
    row = [*map(str, names.values()), *(f"{share:.1%}" for share in figures.values())]
    print("| " + " | ".join(row) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experiments", type=int, default=1000, help="for each row (1000)")
    count = parser.parse_args().experiments
    if count < 1:
        parser.error("--experiments must be at least 1")
    print(f"{count:,} experiments in each row, of {SEEDS} seeds unless stated")
    missed = []
    for number, recursion in enumerate(RECURSIONS):
        figures = measure_rates(recursion, count)
        show(number == 0, {"recursion": recursion.label, "exponent": recursion.exponent}, figures)
        missed += [recursion.label] * (not meets_targets(recursion.exponent, figures))
    bent = [
        Gaussian(2, 1, 50, 100_000, start=3),
        Gaussian(2, 1, 200, 100_000, start=0.3),
        Gaussian(1, 0.8, 100, 100_000, start=10),
        Gaussian(0.4, 1, 100, 100_000, start=1),
    ]
    for number, recursion in enumerate(bent):
        names = {"recursion": recursion.label, "exponent": recursion.exponent}
        show(number == 0, names, measure_window(recursion, count))
    gaussian, markov = RECURSIONS[1], Markov(1, 1, 1, 1000)
    bands = [(gaussian, 256), (gaussian, 1024), (gaussian, 20_000), (markov, 1024)]
    for number, (recursion, seeds) in enumerate(bands):
        figures = measure_band(recursion, count, seeds)
        show(number == 0, {"recursion": recursion.label, "seeds": f"{seeds:,}"}, figures)
        missed += [f"the band of {recursion.label}"] * (figures["exact fails"] > FALSE_ALARMS)
    print("\nMissed a target: " + "; ".join(missed) if missed else "\nEvery target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
