"""Where each cell lies in a result, and the coordinates that label it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgtd.errors import InputError
from jaxgtd.sweeps.axes import axis_names
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.description import Case

_STEPS = ("steps",)


def _array(labels: Sequence[Any]) -> np.ndarray:
    """Return a coordinate; a cell that lacks the setting gets NaN, or empty text."""
    if any(isinstance(label, str) for label in labels):
        return np.array(["" if label is None else str(label) for label in labels], dtype=object)
    return np.array([np.nan if label is None else label for label in labels])


class Layout:
    """The result's dimensions before `seed` and `step`. Horizons lie along `step`, not here."""

    def __init__(self, cases: Sequence[Case], cells: Sequence[Cell], taken: set[str]) -> None:
        keys = list(dict.fromkeys(axis.key for case in cases for axis in case.axes))
        self.has_horizons = _STEPS in keys
        self.names = axis_names([key for key in keys if key != _STEPS], taken)
        if clash := taken & set(self.names.values()):
            raise InputError(f'the metric "{clash.pop()}" has the name of an axis. Rename it.')
        if len({frozenset(c.steps for c in cells if c.case is case) for case in cases}) > 1:
            raise InputError("the cases differ in steps, but they share one `step` dimension.")
        first = {axis.key: axis.labels for axis in cases[0].axes if axis.key != _STEPS}
        aligned = all(
            {a.key: a.labels for a in case.axes if a.key != _STEPS} == first for case in cases
        )
        self.coordinates: dict[str, Any] = {}
        self._places: dict[Cell, tuple[int, ...]] = {}
        if aligned:
            named = cases[0].name is not None
            if named:
                self.coordinates["case"] = ("case", _array([case.name for case in cases]))
            for key, labels in first.items():
                self.coordinates[self.names[key]] = (self.names[key], _array(labels))
            for cell in cells:
                along = dict(zip((axis.key for axis in cell.case.axes), cell.indices, strict=True))
                self._places[cell] = (cases.index(cell.case),) * named + tuple(
                    along[k] for k in first
                )
            self.dims = tuple(self.coordinates)
        else:
            rows: dict[tuple[Any, ...], int] = {}
            for cell in cells:
                self._places[cell] = (rows.setdefault(tuple(self.labels(cell).items()), len(rows)),)
            self.coordinates["cell"] = ("cell", np.arange(len(rows)))
            for name in ("case", *self.names.values()):
                self.coordinates[name] = ("cell", _array([dict(row).get(name) for row in rows]))
            self.dims = ("cell",)
        self.shape = tuple(len(self.coordinates[dim][1]) for dim in self.dims)

    def place(self, cell: Cell) -> tuple[int, ...]:
        return self._places[cell]

    def labels(self, cell: Cell, sections: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the cell's case and axis values; with `sections`, only those sections' axes."""
        labels: dict[str, Any] = {} if cell.case.name is None else {"case": cell.case.name}
        for axis, index in zip(cell.case.axes, cell.indices, strict=True):
            if axis.key != _STEPS and (sections is None or axis.key[0] in sections):
                labels[self.names[axis.key]] = axis.labels[index]
        return labels

    def title(self, cell: Cell, sections: Sequence[str] | None = None) -> str:
        """Return the cell's labels as text for a message."""
        labels = self.labels(cell, sections).items()
        return ", ".join(f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in labels)

    def coordinate(self, value: Callable[[Cell], float]) -> tuple[tuple[str, ...], np.ndarray]:
        """Return a number for each cell, over only the dimensions along which it changes."""
        table = np.full(self.shape, np.nan)
        for cell, place in self._places.items():
            table[place] = value(cell)
        dims = list(self.dims)
        for axis in reversed(range(len(dims))):
            first = table.take([0], axis)
            if np.array_equal(table, np.broadcast_to(first, table.shape), equal_nan=True):
                table = first.squeeze(axis)
                del dims[axis]
        return tuple(dims), table
