"""A sweep, checked and solved, before anything is simulated or written."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxgtd.errors import InputError, Unavailable, located
from jaxgtd.sweeps.cells import Cell, expand
from jaxgtd.sweeps.checkpoints import checkpoints
from jaxgtd.sweeps.description import Description
from jaxgtd.sweeps.exact import Exact
from jaxgtd.sweeps.layout import Layout
from jaxgtd.sweeps.metrics import Measure, Requested, default_metrics, measure, read_metrics
from jaxgtd.sweeps.names import NEAREST

_DEFAULT_CHECKPOINTS = 60
_CELLS_NAMED = 3


class Plan:
    def __init__(self, description: Description) -> None:
        self.description, self.exact = description, Exact()
        with located(description.origin):
            self.cells = expand(description)
            given = description.metrics
            self._requested = None if given is None else read_metrics(given, description.folder)
            self.layout = Layout(description.cases, self.cells, set(self._requested or ()))
            self.rule = description.checkpoints or _DEFAULT_CHECKPOINTS
            # The result's `step` coordinate. A folder that is carried on may add to it.
            if self.layout.has_horizons:
                self.steps = tuple(sorted({cell.steps for cell in self.cells}))
            else:
                self.steps = checkpoints(self.rule, self.cells[0].steps)
            self._notes: dict[str, dict[str, None]] = {}
            for cell in self.cells:
                for note in getattr(cell.problem, "notes", ()):
                    self.note(cell, note, ["problem"])
                self.optional(self.exact.limits, cell)  # refuses a chain with no single limit

    def checkpoints(self, cell: Cell) -> tuple[int, ...]:
        """Return the steps at which a cell is measured: with horizons, only its last."""
        return (cell.steps,) if self.layout.has_horizons else self.steps

    def note(self, cell: Cell | None, text: str, sections: Sequence[str] | None = None) -> None:
        """Record something that the user should know about a cell, or about the sweep."""
        title = "" if cell is None else self.layout.title(cell, sections)
        self._notes.setdefault(text, {})[title] = None

    @property
    def notes(self) -> list[str]:
        """Each note once, with the cells that it concerns."""
        lines = []
        for text, titles in self._notes.items():
            named = [title for title in titles if title]
            more = f"; and {len(named) - _CELLS_NAMED:,} more" * (len(named) > _CELLS_NAMED)
            lines.append(f"{text} ({'; '.join(named[:_CELLS_NAMED])}{more})" if named else text)
        return lines

    @staticmethod
    def optional(answer: Callable[[Cell], Any], cell: Cell, otherwise: Any = None) -> Any:
        """Return an exact answer, or `otherwise` where there is none."""
        try:
            return answer(cell)
        except Unavailable:
            return otherwise

    @cached_property
    def metrics(self) -> Requested:
        """The metrics asked for or, by default, those that suit every cell, or else any."""
        if self._requested is not None:
            return self._requested
        suited = [default_metrics(cell, self.exact) for cell in self.cells]
        every = dict.fromkeys(name for names in suited for name in names)
        return {name: None for name in every if all(name in names for names in suited)} or every

    @cached_property
    def measures(self) -> dict[str, dict[Cell, Measure]]:
        """What is recorded, for each cell that has it. A metric that no cell has is refused."""
        found: dict[str, dict[Cell, Measure]] = {}
        with located(self.description.origin):
            for name, function in self.metrics.items():
                found[name], reasons = {}, {}
                for cell in self.cells:
                    try:
                        found[name][cell] = measure(name, function, cell, self.exact)
                    except Unavailable as reason:
                        reasons[cell] = str(reason)
                if not found[name]:
                    raise InputError(
                        f"the metric {name} is not available: {reasons[self.cells[0]]}"
                    )
                for cell, why in reasons.items():
                    self.note(cell, f"{name} is left as NaN: {why}", ["problem", "algorithm"])
        if several := [cell for cell in self.cells if self._limit_count(cell) > 1]:
            found[NEAREST] = {cell: measure(NEAREST, None, cell, self.exact) for cell in several}
        return found

    def _limit_count(self, cell: Cell) -> int:
        return len(getattr(self.optional(self.exact.limits, cell), "solutions", ()))

    def mixing_coordinates(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        answers = {
            "second_eigenvalue": self.exact.second_eigenvalue,
            "mixing_time": self.exact.mixing_time,
        }
        return {
            name: self.layout.coordinate(partial(self.optional, answer, otherwise=np.nan))
            for name, answer in answers.items()
        }
