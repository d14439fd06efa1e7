"""`jaxgtd predict`, for people and as JSON."""

import math
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from jaxgtd.api import predictions
from jaxgtd.cli.printing import console, print_json
from jaxgtd.errors import printable


def _rows(sweep: Path) -> list[dict[str, Any]]:
    found = predictions(sweep)
    return [
        {
            "cell": found.plan.layout.labels(each.cell),
            "exponent": each.asymptote.exponent,
            "constant": each.asymptote.constant,
            "reason": each.reason,
            "steps": found.plan.steps,
            "squared_error": each.errors,
            "floor": each.asymptote.floor,
            "source": each.model and each.model.update.source,
        }
        for _, each in sorted(found.by_place.items())
    ]


def _shown(value: object) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.4g}"
    return printable(value)


def _print_table(rows: list[dict[str, Any]]) -> None:
    axes = list(dict.fromkeys(name for row in rows for name in row["cell"]))
    reasons = dict.fromkeys(row["reason"] for row in rows if row["reason"])
    numbers = {reason: str(number) for number, reason in enumerate(reasons, 1)}
    last = rows[0]["steps"][-1]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in axes:
        table.add_column(printable(name), overflow="fold")
    for name in ("exponent", "constant", f"exact at {last:,}"):
        table.add_column(name, justify="right", overflow="fold")
    if reasons:
        table.add_column("note", justify="right")
    for row in rows:
        values = [row["cell"].get(name, "") for name in axes]
        values += [row["exponent"], row["constant"], row["squared_error"][-1]]
        if reasons:
            values.append(numbers.get(row["reason"], ""))
        table.add_row(*map(_shown, values))
    screen = console()
    screen.print("Mean squared error ~ constant x T^exponent")
    screen.print(table)
    for reason, number in numbers.items():
        screen.print(f"{number}: {printable(reason)}")


def print_prediction(sweep: Path, as_json: bool) -> None:
    (print_json if as_json else _print_table)(_rows(sweep))
