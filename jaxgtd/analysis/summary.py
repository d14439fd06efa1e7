"""A result in a row for each cell and metric: as data, as CSV and as a table."""

import csv
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from jaxgtd.analysis.cells import (
    Index,
    Labels,
    as_errors,
    at,
    describe,
    indices,
    labels_of,
    metrics_of,
    show,
)
from jaxgtd.analysis.rates import fit
from jaxgtd.analysis.sample import Sample, mean_interval, read
from jaxgtd.sweeps.names import REWARDS

FORMAT_VERSION = 1
TABLE_ROWS = 100
PREDICTIONS = ("predicted_squared_error", "asymptotic_squared_error")


@dataclass(frozen=True)
class Row:
    """One metric of one cell. Intervals are 95%, and what does not exist is NaN."""

    labels: Labels
    metric: str
    seeds: int
    diverged: int
    step: float
    mean: float
    mean_low: float
    mean_high: float
    exponent: float = math.nan
    exponent_low: float = math.nan
    exponent_high: float = math.nan
    window_first: float = math.nan
    window_last: float = math.nan
    plateau: bool = False
    predicted_exponent: float = math.nan
    predicted: float = math.nan
    ratio_to_prediction: float = math.nan


def summarise(result: xr.Dataset) -> list[Row]:
    """Return a row for each metric of each cell that has it, the leading metric's rows first."""
    result, rows = in_order(result), []
    for metric in metrics_of(result):
        errors = as_errors(result[metric])
        for index, labels in zip(indices(errors), labels_of(errors), strict=True):
            sample = read(errors, index, skip_nan=True)
            if not sample.absent:
                rows.append(_row(result, metric, index, labels, sample))
    return rows


def in_order(result: xr.Dataset) -> xr.Dataset:
    """Return `result` with increasing steps: a `steps` axis may list horizons in any order."""
    return result if result.indexes["step"].is_monotonic_increasing else result.sortby("step")


def diverged_count(result: xr.Dataset, index: Index, sample: Sample) -> int:
    # An infinite value alone is no proof: GTD's gap is infinite when there is no radius.
    if "diverged_at" in result:
        return int(np.count_nonzero(at(result["diverged_at"], index)))
    return sample.diverged


def _row(result: xr.Dataset, metric: str, index: Index, labels: Labels, sample: Sample) -> Row:
    recorded = np.flatnonzero(sample.groups)
    sample = sample.select(recorded)
    mean, low, high = (float(x[0]) for x in mean_interval(sample.select([-1])))
    more: dict[str, Any] = {}
    if metric not in REWARDS and not sample.signed and np.count_nonzero(sample.steps) > 1:
        rate = fit(sample)
        more.update(exponent=rate.exponent, exponent_low=rate.low, exponent_high=rate.high)
        more.update(window_first=rate.first, window_last=rate.last, plateau=rate.plateau)
    if metric == "squared_error":
        if "predicted_exponent" in result:
            more["predicted_exponent"] = float(at(result["predicted_exponent"], index))
        known = (float(at(result[k], index)[recorded[-1]]) for k in PREDICTIONS if k in result)
        if predicted := next((value for value in known if 0 < value < math.inf), None):
            more.update(predicted=predicted, ratio_to_prediction=mean / predicted)
    diverged, step = diverged_count(result, index, sample), float(sample.steps[-1])
    return Row(labels, metric, sample.seeds, diverged, step, mean, low, high, **more)


def write_summary(rows: Sequence[Row], path: str | os.PathLike[str]) -> None:
    """Write `rows` as CSV. A value that does not exist is left empty."""
    axes = _axes(rows)
    columns = [field.name for field in fields(Row) if field.name != "labels"]
    taken = [*columns, "format_version"]
    header = [f"axis_{axis}" if axis in taken else axis for axis in axes] + taken
    partial = Path(path).with_name(f".{Path(path).name}.partial")
    with partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_field, header))
        for row in rows:
            values = [row.labels.get(axis, "") for axis in axes]
            values += [getattr(row, column) for column in columns]
            writer.writerow(map(_field, [*values, FORMAT_VERSION]))
    partial.replace(path)


def _field(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    # A spreadsheet would run these as formulas.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def summary_table(rows: Sequence[Row], width: int = 80) -> Table:
    """Return the leading metric of each cell as a table, and a second if it fits in `width`."""
    cells: dict[tuple[Any, ...], dict[str, Row]] = {}
    for row in rows:
        cells.setdefault(tuple(row.labels.items()), {})[row.metric] = row
    metrics = list(dict.fromkeys(row.metric for row in rows))
    # A metric that some cases lack would leave their lines empty.
    metrics.sort(key=lambda metric: not all(metric in cell for cell in cells.values()))
    shown = list(cells.values())[:TABLE_ROWS]
    firsts = [next(iter(cell.values())) for cell in shown]

    names = [(show(k), [show(row.labels.get(k, "")) for row in firsts]) for k in _axes(firsts)]
    leading = _metric_columns(shown, metrics[0]) if metrics else []
    ratios = [cell.get("squared_error") for cell in shown]
    notes = _filled(
        ("error /\npredicted", [_number(row.ratio_to_prediction) if row else "" for row in ratios]),
        ("diverged", [f"{row.diverged}/{row.seeds}" if row.diverged else "" for row in firsts]),
    )
    fold = _width(names + leading + notes) > width
    if fold and names:
        names = [("cell", [describe(row.labels) for row in firsts])]
    elif metrics:
        windows = [_window(cell.get(metrics[0])) for cell in shown]
        second = _metric_columns(shown, metrics[1]) if len(metrics) > 1 else []
        for extra in (_filled(("window", windows)), second):
            leading += extra if _width(names + leading + extra + notes) <= width else []

    caption = ["Final means over seeds; ± is a 95% interval."]
    if any(text.startswith("*") for _, texts in leading for text in texts):
        caption.append("* The error is on a plateau: at its floor, or not yet falling.")
    if notes and notes[0][0] != "diverged" and metrics[0] != "squared_error":
        caption.append("The prediction is of squared_error.")
    if any(
        row and (row.ratio_to_prediction > 3 or row.ratio_to_prediction < 1 / 3) for row in ratios
    ):
        caption.append("A run may be too short to near a predicted asymptote: see jaxgtd predict.")
    if len(cells) > len(shown):
        caption.append(f"These are the first {len(shown)} of {len(cells):,} cells.")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    table.caption, table.caption_justify = Text(" ".join(caption), style="dim"), "left"
    for header, _ in names:
        table.add_column(Text(header), overflow="fold")
    for header, _ in leading + notes:
        table.add_column(Text(header), justify="right", no_wrap=True)
    for line in zip(*(texts for _, texts in names + leading + notes), strict=True):
        table.add_row(*map(Text, line))
    return table


Column = tuple[str, list[str]]


def _axes(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(axis for row in rows for axis in row.labels))


def _filled(*columns: Column) -> list[Column]:
    return [column for column in columns if any(column[1])]


def _width(columns: list[Column]) -> int:
    return sum(2 + max(map(cell_len, [*head.split("\n"), *texts])) for head, texts in columns) - 2


def _metric_columns(cells: list[dict[str, Row]], metric: str) -> list[Column]:
    rows = [cell.get(metric) for cell in cells]
    name = show(metric)
    header = "\n".join(name[start : start + 20] for start in range(0, len(name), 20))
    return _filled(
        (header, [_mean(row) if row else "" for row in rows]),
        ("exponent", [_exponent(row) if row else "" for row in rows]),
    )


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:#.3g}".removesuffix(".")


def _mean(row: Row) -> str:
    margin = max(row.mean_high - row.mean, row.mean - row.mean_low)
    if not math.isfinite(margin):
        return _number(row.mean)
    if row.metric in REWARDS or margin >= 10 * row.mean:
        return f"{_number(row.mean)} ±{margin:.2g}"
    share = margin / row.mean
    return f"{row.mean:.2e} ±{share:.{int(share < 0.0995)}%}"


def _exponent(row: Row) -> str:
    if math.isnan(row.exponent):
        return ""
    margin = row.exponent_high - row.exponent
    text = f"{row.exponent:z.2f}" + ("" if math.isnan(margin) else f" ±{max(margin, 0.01):.2f}")
    return "* " * row.plateau + text


def _window(row: Row | None) -> str:
    if row is None or math.isnan(row.exponent):
        return ""
    return f"{row.window_first:.0f}-{row.window_last:.0f}"
