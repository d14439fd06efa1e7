"""Each part of a problem's input is used, or refused by name."""

import io

import gymnasium
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxgtd
from tests.helpers.sweeps import warned

pytestmark = pytest.mark.quick

STATES = ["low", "high"]
MOVES = pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], STATES, STATES)
REWARDS = pd.Series([0.0, 1.0], STATES)
VALUES = np.linalg.solve(np.eye(2) - 0.9 * MOVES.to_numpy(), [0, 1])  # 1.96 and 4.13


def values(**problem):
    sweep = {"problem": {"discount": 0.9, **problem}, "algorithm": "td"}
    return np.array(jaxgtd.solve(sweep)[0]["values"])


def notes(**problem):
    return " ".join(jaxgtd.load_problem({"discount": 0.9, **problem}).notes)


@pytest.mark.parametrize(
    ("transitions", "rewards"),
    [
        (MOVES[["high", "low"]], [0, 1]),
        (MOVES, REWARDS[::-1]),
        (xr.DataArray(MOVES[["high", "low"]]), xr.DataArray(REWARDS[::-1])),
        (MOVES.to_numpy(), pd.Series([1, 0], [1, 0])),
        (pd.DataFrame(MOVES.to_numpy()[:, ::-1], columns=["1", "0"]), [0, 1]),
        ([MOVES, MOVES.iloc[::-1], MOVES], pd.DataFrame(dict.fromkeys("abc", REWARDS))[::-1]),
    ],
)
def test_labelled_arrays_are_matched_by_their_labels(transitions, rewards):
    assert_allclose(values(transitions=transitions, rewards=rewards), VALUES)


def test_features_and_starts_follow_their_labels_and_features_keep_their_columns():
    features = pd.DataFrame([[1, 2], [3, 4]], STATES[::-1], STATES[::-1])
    given = {"features": features, "initial": pd.Series({"high": 1, "low": 0})}
    problem = jaxgtd.problems.finite_problem(MOVES, REWARDS, 0.9, **given)
    assert problem.features.tolist() == [[3, 4], [1, 2]] and problem.initial.tolist() == [0, 1]


def test_labels_that_do_not_match_are_named():
    with pytest.raises(jaxgtd.InputError, match=r"rewards is labelled \(hi, low\)"):
        values(transitions=MOVES, rewards=pd.Series({"hi": 1, "low": 0}))
    assert "by position" in notes(transitions=MOVES.add_prefix("to "), rewards=[0, 1])
    assert notes(transitions=MOVES, rewards=REWARDS) == ""


@pytest.fixture(params=["file", "frame"])
def table(request, tmp_path):
    def made(text):
        (tmp_path / "moves.csv").write_text(text)
        return tmp_path / "moves.csv" if request.param == "file" else pd.read_csv(io.StringIO(text))

    return made


@pytest.mark.parametrize("ending", ["done,False,True", "Terminated,0,1", "terminal,FALSE,TRUE"])
def test_a_column_that_ends_episodes_is_used(table, ending):
    text = "state,next_state,probability,reward,{}\n0,1,1,0,{}\n1,0,1,1,{}\n"
    assert_allclose(values(edges=table(text.format(*ending.split(","))))[:2], [0.9, 1])


@pytest.mark.parametrize("headings", ["source,target,probability,reward", "to,from,p,r"])
def test_ordinary_headings_load(table, headings):
    edges = table(f"{headings}\n0,1,1,1\n1,0,1,1\n")
    assert_allclose(values(edges=edges), [10, 10])
    assert notes(edges=edges) == ""


def test_another_column_is_refused_or_named_in_a_warning(table):
    with pytest.raises(jaxgtd.InputError, match='"discount" is not known'):
        values(edges=table("state,next_state,probability,reward,discount\n0,0,1,1,0.5\n"))
    assert '"gain" as reward' in notes(edges=table("s,a,next,p,gain\n0,0,0,1,1\n"))
    assert '"ends" of edges' in notes(edges=table("s,next,p,r,ends\n0,0,1,1,no\n"))


def test_a_wrapper_that_changes_the_problem_is_refused():
    lake = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1"))
    best = jaxgtd.solve(
        {"problem": {"transitions": lake, "discount": 0.9}, "algorithm": "q_learning"}
    )
    assert best[0]["values"][0] == pytest.approx(0.0689, abs=1e-4)
    scaled = gymnasium.wrappers.TransformReward(lake, lambda reward: 10 * reward)
    with pytest.raises(jaxgtd.InputError, match="wrapper TransformReward"):
        values(transitions=gymnasium.wrappers.TimeLimit(scaled, 10))


def test_a_reward_or_a_move_that_a_terminal_state_loses_gets_a_warning():
    chain = {"transitions": np.eye(3, k=1), "rewards": [-0.04, -0.04, 1], "terminal": [2]}
    sweep = {"problem": chain | {"discount": 0.9}, "algorithm": "td", "step_size": 0.1, "steps": 9}
    assert "reward of terminal state 2 is never paid" in warned(jaxgtd.run, sweep)[1]
    assert notes(**chain | {"rewards": [-0.04, 1, 0]}) == ""
    assert "give `initial`" in notes(transitions=[[[(1, 1, 0, False)]], [[(1, 0, 1, True)]]])


def test_rows_of_state_action_pairs_are_pointed_to_edges():
    with pytest.raises(jaxgtd.InputError, match="`edges`"):
        values(transitions=[[0.5, 0.5], [0, 1], [0, 1]], rewards=[5, 10, -1])
