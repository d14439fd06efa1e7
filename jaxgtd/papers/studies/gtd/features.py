"""Claim 8: how the error, beside the bound, grows with the features' norm and number."""

import xarray as xr
from matplotlib.axes import Axes

from jaxgtd.analysis import fit_rate
from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import Judgement, log_slope, measured_exponent
from jaxgtd.papers.studies.study import MEASURED, Finding, Study

_PAIRS = (
    ("estimation_error", "wang_theorem_2", "Theorem 2's order"),
    ("gap", "wang_lemma_1", "Lemma 1"),
)


def _measured(runs: xr.Dataset, setting: str, word: str, ax: Axes) -> Judgement:
    """Fit the last errors as a power of a setting."""
    values, details = runs[setting].values, []
    rates = {metric: fit_rate(runs[metric], against=setting) for metric, _, _ in _PAIRS}
    for (metric, name, label), colour in zip(_PAIRS, figures.COLOURS, strict=False):
        means, bound = runs[metric].mean("seed").values, runs[f"bound_{metric}_{name}"].values
        shown = metric.replace("_", " ")
        ax.plot(values, means, "o-", color=colour, label=f"mean {shown}")
        ax.plot(values, bound, "--", color=colour, label=label)
        listed = ", ".join(f"{mean:.2g} at {x:g}" for mean, x in zip(means, values, strict=True))
        details.append(
            f"The {shown} is {listed}. It goes as {word}^{rates[metric].exponent.item():.2f}, and"
            f" {label} as {word}^{log_slope(values, bound):.2f}."
        )
    return measured_exponent(rates["estimation_error"], details)


def check_features(study: Study) -> list[Finding]:
    runs = study.run("features").isel(step=-1)
    figure, axes = figures.log_panels(1, 2, sharey=True)
    judged = {}
    settings = {"norm": "feature_scale", "number": "features"}
    for ax, (case, setting) in zip(axes, settings.items(), strict=True):
        judged[case] = _measured(runs.isel(cell=runs["case"].values == case), setting, case, ax)
        ax.set_xlabel(f"the features' {case}")
    saved = study.save(figures.with_one_legend(figure), "features")
    return [
        judged[case].finding(
            id,
            claim=f"How the error, beside the bound, grows with the features' {case}.",
            criterion="None: the paper says only that its bound grows.",
            expected=MEASURED,
            quantity=f"the estimation error's exponent in the {case}",
            figure=saved,
            sweeps=("features",),
        )
        for id, case in (("gtd-8a", "norm"), ("gtd-8b", "number"))
    ]
