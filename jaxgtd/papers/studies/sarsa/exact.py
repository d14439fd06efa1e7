"""SARSA's mean update, for the claims that need more of it than `jaxgtd.solve` gives."""

import jaxgtd
from jaxgtd.problems import FiniteProblem
from jaxgtd.theory.solutions import policies
from jaxgtd.theory.solutions.control import ControlTheory


def finite_problem(section: dict[str, object]) -> FiniteProblem:
    problem = jaxgtd.load_problem(section)
    assert isinstance(problem, FiniteProblem)
    return problem


def softmax_sarsa(problem: FiniteProblem, inverse_temperature: float) -> ControlTheory:
    return ControlTheory(problem, policies.softmax(problem.action_features, inverse_temperature))
