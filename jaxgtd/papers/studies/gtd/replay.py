"""Claim 7: experience replay helps."""

import xarray as xr
from matplotlib.figure import Figure

from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import increasing
from jaxgtd.papers.studies.study import NOT_SUPPORTED, SUPPORTED, Finding, Study

_GAIN = 1.1  # a pool that changes nothing must be able to fail, so it needs a margin
_POOLS = {
    "none": "no replay",
    "growing": "a pool of every sample so far",
    "prefilled": "a pool filled beforehand",
    "short": "a pool of 10",
}
# Replay removes the bias of order τα, which leads at the larger step. A pool that grows with the
# run also draws early samples more often, and so doubles the variance, which leads at the smaller.
# A short pool only reorders samples, over fewer steps than the learner remembers.
_REGIMES = (
    ("gtd-7a", "growing", 0.001, NOT_SUPPORTED),
    ("gtd-7b", "growing", 0.01, SUPPORTED),
    ("gtd-7c", "prefilled", 0.001, SUPPORTED),
    ("gtd-7d", "prefilled", 0.01, SUPPORTED),
    ("gtd-7e", "short", 0.001, NOT_SUPPORTED),
    ("gtd-7f", "short", 0.01, NOT_SUPPORTED),
)


def _figure(gap: xr.DataArray) -> Figure:
    figure, axes = figures.log_panels(1, 2, sharey=True)
    for scale, ax in zip(gap["scale"].values, axes, strict=True):
        for (case, label), colour in zip(_POOLS.items(), figures.COLOURS, strict=False):
            errors, line = gap.sel(case=case, scale=scale), "--" if case == "short" else "-"
            figures.draw_mean(ax, errors, colour, label=label, linestyle=line)
        ax.set_title(f"α = {scale:g}", size=figures.FONT)
        ax.set_xlabel("updates")
    axes[0].set_ylabel("mean gap")
    return figures.with_one_legend(figure)


def _in_the_experiment(gap: xr.DataArray) -> tuple[str, ...]:
    cells = {"replay": gap.isel(replay=1, drop=True), "no replay": gap.isel(replay=0, drop=True)}
    return increasing(cells).named("The paper's experiment").details


def check_replay(study: Study) -> list[Finding]:
    gap = study.run("replay")["gap"]
    figure, findings = study.save(_figure(gap), "replay"), []
    for id, pool, scale, expected in _REGIMES:
        cells = {_POOLS[case]: gap.sel(case=case, scale=scale) for case in (pool, "none")}
        own = (pool, scale) == ("growing", 0.001)
        findings.append(
            increasing(cells, factor=_GAIN).finding(
                id,
                claim=f"Replay helps, with {_POOLS[pool]} and α = {scale:g}.",
                criterion=f"Without replay the last mean gap is over {_GAIN} times as large.",
                expected=expected,
                quantity="the gap without replay over that with it",
                figure=figure,
                sweeps=("replay", "experiment") if own else ("replay",),
                details=_in_the_experiment(study.run("experiment")["gap"]) if own else (),
            )
        )
    return findings
