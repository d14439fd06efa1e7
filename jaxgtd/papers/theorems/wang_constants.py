"""The constants in the bounds of Wang et al. (2017), computed from a problem's samples."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.problems.saddle import Ball, Box, Domain
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.solutions.saddle import SaddleSolution, probe_points, quadratic_parts
from jaxgtd.theory.solutions.solution import Solution, squared_norms
from jaxgtd.typing import Floats, PyTree

_ENTRIES = 2**22  # the most numbers made at once


class Constants(NamedTuple):
    """Assumptions 1, 5 and 6, in the paper's letters."""

    D: float  # the diameter of X × Y
    L1: float  # √2 √(L₁ₓ² + L₁ᵧ²): each the greatest norm of a sample's partial gradient
    L2: float  # likewise, of that gradient's Lipschitz constant in z = (x, y)
    largest_gap: float  # no point of X × Y has a greater gap


def check_start(start: Floats, projected: Floats) -> None:
    if not np.allclose(projected, start, rtol=1e-9, atol=0):
        raise Unavailable("Assumption 1 needs the initial weights to lie within their domain.")


def _combined(along_x: Floats, along_y: Floats) -> float:
    return math.sqrt(2) * math.hypot(np.max(along_x), np.max(along_y))


def _norm(matrices: Floats) -> Floats:
    return np.linalg.norm(matrices, 2, axis=(-2, -1))


def gtd_constants(chain: Chain, solution: Solution, radius: float, gtd2: bool) -> Constants:
    """Return the constants of ⟨b̂ − Âx, y⟩ − ½ yᵀM̂y on two balls.

    Â = ρφ(φ − γφ')ᵀ has rank one and b̂ lies along φ, so L₁ and L₂ are attained.
    """
    problem, drawn = chain.problem, chain.drawable
    edges, ratios = problem.edges.take(drawn), problem.edge_ratios[drawn]
    features, discounts = problem.features, problem.edge_discounts[drawn]
    lengths, differences = np.sqrt(squared_norms(features))[edges.state], np.empty(drawn.size)
    stride = max(1, _ENTRIES // features.shape[1])
    for part in (slice(start, start + stride) for start in range(0, drawn.size, stride)):
        ahead = discounts[part, None] * features[edges.next_state[part]]
        differences[part] = np.sqrt(squared_norms(features[edges.state[part]] - ahead))
    a, b = ratios * lengths * differences, ratios * lengths * np.abs(edges.reward)
    m = lengths**2 if gtd2 else 1.0
    largest_drift = np.linalg.norm(solution.b) + radius * _norm(solution.A)
    largest_bend = _norm(solution.C) if gtd2 else 1
    return Constants(
        D=2 * math.sqrt(2) * radius,
        L1=_combined(radius * a, b + radius * (a + m)),
        L2=_combined(a, np.hypot(a, m)),
        largest_gap=float(2 * radius * largest_drift + radius**2 * largest_bend / 2),
    )


def largest_entry(chain: Chain) -> float:
    """Return L, which bounds every entry of the features that a run can see."""
    return float(np.abs(chain.problem.features[chain.reachable]).max())


def proposition_1(chain: Chain, diameter: float, m: Floats) -> tuple[float, float]:
    """Return the paper's upper bounds on L₁ and L₂, as printed. They can be too small."""
    problem, drawn = chain.problem, chain.drawable
    ratio, reward = problem.edge_ratios[drawn].max(), np.abs(problem.edges.reward[drawn]).max()
    entry, size = largest_entry(chain), problem.features.shape[1]
    slope = 2 * (1 + problem.discount) * ratio * entry**2 * size
    first, second = diameter * slope + ratio * entry * reward + _norm(m), slope + _norm(m)
    return float(math.sqrt(2) * first), float(math.sqrt(2) * second)


def _enclosed(domain: Domain, size: int) -> tuple[Floats, float]:
    """Return the centre and radius of the least ball that holds a domain."""
    if isinstance(domain, Ball):
        return np.zeros(size), domain.radius
    if isinstance(domain, Box):
        low, high = (np.broadcast_to(end, size) for end in (domain.low, domain.high))
        return (low + high) / 2, float(np.linalg.norm(high - low)) / 2
    raise Unavailable("Assumption 1 needs bounded domains: give x and y each a Ball or a Box.")


def saddle_constants(solution: SaddleSolution) -> Constants:
    """Return the constants of an objective that is quadratic for every sample.

    L₂ is attained. L₁ is an upper bound, by the triangle inequality about the domains' centres.
    """
    problem = solution.problem
    cut, size = problem.x_size, problem.x_size + problem.y_size
    x_centre, x_radius = _enclosed(problem.x_domain, cut)
    y_centre, y_radius = _enclosed(problem.y_domain, problem.y_size)
    centre, points = np.concatenate([x_centre, y_centre]), probe_points(size)
    x, y = slice(0, cut), slice(cut, size)

    def gradients(sample: PyTree) -> PyTree:
        return jax.vmap(jax.grad(lambda z: problem.objective(z[x], z[y], sample)))(points)

    batched, stride = jax.jit(jax.vmap(gradients)), max(1, _ENTRIES // points.size)
    steepest, bendiest = np.zeros(2), np.zeros(2)
    for start in range(0, problem.chain.states, stride):
        rows = jax.tree.map(lambda leaf, at=start: leaf[at : at + stride], problem.samples)
        with jax.enable_x64(True):
            parts = quadratic_parts(np.asarray(batched(rows)))
        if parts is None:
            raise Unavailable(
                "L₁ and L₂ are known only where each sample's objective is quadratic."
            )
        hessians = parts[1]
        slopes = parts[0] + hessians @ centre
        for side, own in enumerate((x, y)):
            reach = x_radius * _norm(hessians[:, own, x]) + y_radius * _norm(hessians[:, own, y])
            lengths = np.sqrt(squared_norms(slopes[:, own])) + reach
            steepest[side] = np.max(lengths, initial=steepest[side])
            bendiest[side] = np.max(_norm(hessians[:, own]), initial=bendiest[side])
    # A gap is a difference of two values of the mean objective.
    hessian, slope = solution.hessian, solution.slope + solution.hessian @ centre
    either_way = x_radius * np.linalg.norm(slope[x]) + y_radius * np.linalg.norm(slope[y])
    either_way += x_radius * y_radius * _norm(hessian[x, y])
    one_way = (x_radius**2 * _norm(hessian[x, x]) + y_radius**2 * _norm(hessian[y, y])) / 2
    return Constants(
        D=2 * math.hypot(x_radius, y_radius),
        L1=_combined(*steepest),
        L2=_combined(*bendiest),
        largest_gap=float(2 * either_way + one_way),
    )
