"""Figures draw where matplotlib is set to use LaTeX, and hand it none of their texts."""

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.texmanager import TexManager

import jaxgtd
from jaxgtd.analysis import plots
from tests.helpers.sweeps import sweep


@pytest.fixture(autouse=True)
def latex_that_refuses(monkeypatch):
    def refuse(_, text, *arguments, **options):
        raise RuntimeError(f"LaTeX was handed {text}")

    monkeypatch.setattr(TexManager, "get_text_width_height_descent", refuse)
    with matplotlib.rc_context({"text.usetex": True}):
        yield


def test_figures_draw(tmp_path):
    result = jaxgtd.run(sweep(steps=20_000, sweep={"step_size": np.geomspace(0.01, 0.1, 9)}))
    plots.save_figures(result, tmp_path)
    assert (tmp_path / "squared_error.png").exists()
    for ax in (None, Figure().subplots()):
        plots.plot_curves(result.squared_error, ax).figure.savefig(tmp_path / "mine.pdf")


def test_the_users_own_title_is_left_to_latex(tmp_path):
    ax = Figure().subplots()
    ax.set_title("mine")
    plots.plot_curves(np.arange(1.0, 7).reshape(2, 3), ax, steps=[1, 10, 100])
    with pytest.raises(RuntimeError, match=r"handed (mine|lp)"):
        ax.figure.savefig(tmp_path / "mine.png")
