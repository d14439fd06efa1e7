"""Where each cell lies in a result, and the coordinates that label it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgtd.errors import InputError, printable
from jaxgtd.sweeps.config.axes import axis_names, leader_of
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.config.description import Case

_STEPS = ("steps",)


def _array(labels: Sequence[Any]) -> np.ndarray:
    """Return a coordinate; a cell that lacks the setting gets NaN, or empty text."""
    if all(isinstance(label, int) and 0 <= label < 2**64 for label in labels):
        return np.array(labels, np.int64 if max(labels) < 2**63 else np.uint64)
    # A float would round a large whole number, such as a root seed.
    if any(
        isinstance(label, str) or (isinstance(label, int) and abs(label) > 2**53)
        for label in labels
    ):
        return np.array(["" if label is None else str(label) for label in labels])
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
        first, *others = (
            {a.key: (a.labels, a.together) for a in case.axes if a.key != _STEPS} for case in cases
        )
        self.coordinates: dict[str, Any] = {}
        self._places: dict[Cell, tuple[int, ...]] = {}
        if all(other == first for other in others):
            named, axes = cases[0].name is not None, cases[0].axes
            if named:
                self.coordinates["case"] = ("case", _array([case.name for case in cases]))
            for axis in (axis for axis in axes if axis.key != _STEPS):
                dim = self.names[leader_of(axis, axes).key]
                self.coordinates[self.names[axis.key]] = (dim, _array(axis.labels))
            free = [axis.key for axis in cases[0].free_axes if axis.key != _STEPS]
            for cell in cells:
                along = dict(zip((axis.key for axis in cell.case.axes), cell.indices, strict=True))
                case = [cases.index(cell.case)] if named else []
                self._places[cell] = (*case, *(along[key] for key in free))
            self.dims = tuple(name for name, (dim, _) in self.coordinates.items() if name == dim)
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
        texts = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in labels)
        return printable(", ".join(texts))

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
