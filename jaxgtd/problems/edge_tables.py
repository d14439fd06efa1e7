"""A table of edges with headings, from a CSV file or pandas. One rule reads both."""

from typing import Any

import numpy as np

from jaxgtd.errors import InputError
from jaxgtd.typing import Floats
from jaxgtd.values import canonical, shown

# The columns in their usual order, each with the other headings that it goes by.
_COLUMNS = {
    "state": ("s", "from", "source"),
    "action": ("a",),
    "next_state": ("next", "nextstate", "next_s", "s_next", "s'", "to", "target"),
    "probability": ("p", "prob"),
    "reward": ("r",),
    "terminated": ("done", "terminal"),
}
_REQUIRED = ("state", "next_state", "probability")
_TRUTH = {"true": "1", "false": "0"}


def _column_name(heading: object) -> str | None:
    word = canonical(heading).replace(" ", "_")
    return next((name for name, others in _COLUMNS.items() if word in (name, *others)), None)


def _numbers(column: Any) -> Floats:
    """Return a column's numbers, with NaN for whatever is not one."""
    import pandas

    if not pandas.api.types.is_numeric_dtype(column):
        column = column.astype(str).str.strip().str.lower().replace(_TRUTH)
    return pandas.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _positions(frame: Any, notes: list[str]) -> dict[str, int]:
    """Return where each column is: by its heading, or else by its place in the usual order."""
    headings, found = list(frame.columns), dict[str, int]()
    unknown = []
    for position, heading in enumerate(headings):
        if (name := _column_name(heading)) in found:
            raise InputError(f"the column {shown(heading)} is a second {name}. Keep one.")
        if name is not None:
            found[name] = position
        elif np.isnan(_numbers(frame.iloc[:, position])).all():
            notes.append(f"the column {shown(heading)} of edges holds no numbers, so is not read.")
        else:
            unknown.append(position)
    read = sorted([*found.values(), *unknown])
    usual = dict(zip(_REQUIRED if len(read) == 3 else _COLUMNS, read[:5], strict=False))
    fits = len(read) <= 5 and found.items() <= usual.items()
    if unknown and not fits:
        raise InputError(
            f"the column {shown(headings[unknown[0]])} is not known. Drop it, or name it as one "
            f"of: {', '.join(_COLUMNS)}."
        )
    if unknown:
        found = usual
    if unknown and list(map(str, headings)) != list(map(str, range(len(headings)))):
        taken = (f"{shown(headings[at])} as {name}" for name, at in usual.items() if at in unknown)
        notes.append(f"by their places, the columns of edges were read so: {', '.join(taken)}.")
    if missing := [name for name in _REQUIRED if name not in found]:
        raise InputError(f'there is no column "{missing[0]}".')
    return found


def columns_of(frame: Any, notes: list[str]) -> dict[str, Floats]:
    """Return the table's columns by their own names, in the usual order. `action` is among them."""
    # pandas saves its row numbers under no heading, and a spreadsheet saves empty rows.
    frame = frame.loc[:, [not str(each).startswith("Unnamed: ") for each in frame.columns]]
    rows = np.flatnonzero(frame.notna().any(axis=1))
    frame = frame.iloc[rows]
    found = {"action": np.zeros(len(frame))}
    for name, position in _positions(frame, notes).items():
        found[name] = _numbers(frame.iloc[:, position])
        for row in np.flatnonzero(np.isnan(found[name]))[:1]:
            entry = frame.iat[row, position]
            raise InputError(
                f"row {rows[row] + 1} under the headings has "
                f"{shown(entry) if isinstance(entry, str) else 'nothing'} as its {name}. Write a "
                "number, with a point for decimals."
            )
    if not np.isin(found.get("terminated", 0), (0, 1)).all():
        raise InputError("the column that says where episodes end must hold true or false.")
    return {name: found[name] for name in _COLUMNS if name in found}
