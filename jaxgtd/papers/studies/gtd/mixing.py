"""Claim 6: slower mixing gives a larger gap. With it, the paper's figure."""

import xarray as xr
from matplotlib.figure import Figure

from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import (
    Judgement,
    all_of,
    exponent_in_mixing_time,
    has_exponent,
    increasing,
    together,
)
from jaxgtd.papers.studies.gtd.runs import EXPERIMENT_STEPS, window
from jaxgtd.papers.studies.study import MEASURED, NOT_SUPPORTED, SUPPORTED, Finding, Study

_FLAT = 0.15


def _chain(eigenvalue: float) -> str:
    return f"λ₂ = {eigenvalue:g}" if eigenvalue else "independent"


def _chains(gap: xr.DataArray) -> dict[str, xr.DataArray]:
    values = gap["problem_second_eigenvalue"].values
    return {_chain(value): gap.isel(problem_second_eigenvalue=i) for i, value in enumerate(values)}


def _figure(gap: xr.DataArray) -> Figure:
    figure, axes = figures.log_panels(2, 3, sharex=True, sharey="col")
    for column, (case, name) in enumerate(EXPERIMENT_STEPS.items()):
        for row, replay in enumerate(("no replay", "replay")):
            chains = _chains(gap.sel(case=case).isel(replay=row))
            for (label, errors), colour in zip(chains.items(), figures.COLOURS, strict=False):
                figures.draw_mean(axes[row, column], errors, colour, label=label)
            axes[row, column].set_title(f"{name}, {replay}", size=figures.FONT)
            axes[row, 0].set_ylabel("mean gap")
        axes[1, column].set_xlabel("updates")
    return figures.with_one_legend(figure)


def floor_grows(gap: xr.DataArray) -> Judgement:
    """Judge whether each cell along `hold` has levelled off, and above the one before."""
    times = gap["mixing_time"].values
    ordered = increasing({f"τ = {time:g}": gap.isel(hold=i) for i, time in enumerate(times)})
    flat = has_exponent(gap, 0.0, tolerance=_FLAT, window=window(gap, 1))
    return together(ordered, flat)


def _floor(study: Study, id: str, holds: slice, where: str, expected: str) -> Finding:
    runs = study.run("floors").isel(hold=holds)
    last = runs.isel(step=-1).mean("seed")
    return floor_grows(runs["gap"]).finding(
        id,
        claim=f"A constant step's floor grows with τ, for samples held {where} 1/α steps.",
        criterion=f"Each gap's exponent over the last decade is within {_FLAT} of 0, and each last"
        " mean exceeds that of the faster chain, seed by seed.",
        expected=expected,
        quantity="the least ratio of neighbours",
        figure=f"{study.paper}_floors.png",
        sweeps=("floors",),
        details=[
            f"The last {name.replace('_', ' ')} is"
            f" {', '.join(f'{value:.2g}' for value in last[name].values)}."
            for name in ("gap", "estimation_error")
        ],
    )


def _exponent(study: Study, id: str, metric: str, bound: str, name: str, stated: float) -> Finding:
    last, shown = study.run("floors").isel(step=-1), metric.replace("_", " ")
    return exponent_in_mixing_time(
        last[metric], last[f"bound_{metric}_{bound}"], name, stated
    ).finding(
        id,
        claim=f"How a constant step's {shown} grows with τ, beside {name}.",
        criterion="None: the bound is only a ceiling.",
        expected=MEASURED,
        quantity="the exponent in τ",
        figure=f"{study.paper}_floors.png",
        sweeps=("floors",),
    )


def check_mixing(study: Study) -> list[Finding]:
    gap = study.run("experiment")["gap"]
    shown = {"figure": study.save(_figure(gap), "experiment"), "sweeps": ("experiment",)}
    plain = gap.isel(replay=0, drop=True)
    orders = {
        case: increasing(_chains(plain.sel(case=case, drop=True))).named(name)
        for case, name in EXPERIMENT_STEPS.items()
    }
    left = plain.isel(step=-1).mean("seed") / plain.isel(step=0).mean("seed")
    return [
        orders.pop("constant").finding(
            "gtd-6a",
            claim="In the paper's experiment, the gap is ordered: independent < 0.31 < 0.634.",
            criterion="At α = 0.001, each last mean gap exceeds the one before, seed by seed.",
            expected=SUPPORTED,
            quantity="the least ratio of neighbours",
            **shown,
        ),
        all_of(orders.values())
        ._replace(verdict=MEASURED)
        .finding(
            "gtd-6b",
            claim="How much mixing matters under the experiment's two decaying step sizes.",
            criterion="None: their steps sum to so little that the start makes most of the gap.",
            expected=MEASURED,
            quantity="the least ratio of neighbours",
            details=[
                f"{name}: the gap ends at {left.sel(case=case).min():.2g} to"
                f" {left.sel(case=case).max():.2g} of its first value."
                for case, name in EXPERIMENT_STEPS.items()
            ],
            **shown,
        ),
        _floor(study, "gtd-6c", slice(None, -1), "up to", SUPPORTED),
        _floor(study, "gtd-6d", slice(-2, None), "beyond", NOT_SUPPORTED),
        _exponent(study, "gtd-6e", "gap", "wang_lemma_1", "Lemma 1", stated=1),
        _exponent(
            study, "gtd-6f", "estimation_error", "wang_theorem_2", "Theorem 2's order", stated=0.5
        ),
    ]
