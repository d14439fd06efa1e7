"""Where finished work goes, and the progress bar that counts it."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jaxgtd.errors import SweepWarning
from jaxgtd.sweeps.blocks import Job, Piece
from jaxgtd.sweeps.folder import DamagedPiece, Folder
from jaxgtd.sweeps.groups import Group
from jaxgtd.sweeps.result import empty_arrays, place

# Where there is no terminal, as in a job's log, a line is printed for each such share.
_LOGGED_SHARE = 0.1


class Meter:
    """Counts updates: those made now, and those found already made."""

    def __init__(self, groups: list[Group], jobs: list[Job], shown: bool) -> None:
        self.groups, self.made, self._logged = groups, 0, 0
        self.total = sum(self._runs(job) * self._last(job) for job in jobs)
        self.console = Console(
            stderr=True, quiet=not shown, highlight=False, markup=False, soft_wrap=True
        )
        columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")
        self._bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            disable=not (shown and self.console.is_interactive),
        )
        self._task = self._bar.add_task("", total=self.total)
        self._lock = threading.Lock()

    def _runs(self, job: Job) -> int:
        down, across = job.extent(self.groups[job.tranche.group])
        return down * across

    def _last(self, job: Job) -> int:
        group = self.groups[job.tranche.group]
        return group.checkpoints[-1]

    def found(self, job: Job, steps: int) -> None:
        with self._lock:
            self.total -= self._runs(job) * steps
            self._bar.update(self._task, total=self.total)

    def advanced(self, job: Job, steps: int) -> None:
        with self._lock:
            self.made += (updates := self._runs(job) * steps)
            self._bar.advance(self._task, updates)
            task, share = self._bar.tasks[0], int(self.made / max(self.total, 1) / _LOGGED_SHARE)
            if self._bar.disable and share > self._logged and (task.time_remaining or 0) > 2:
                self._logged = share
                self.console.print(
                    f"{task.percentage:.0f}% done, about {task.time_remaining:.0f} s left"
                )

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._bar.disable:
            yield
        else:
            with self._bar:
                yield


class InMemory:
    def __init__(self, groups: list[Group], meter: Meter) -> None:
        self.groups, self.advanced = groups, meter.advanced
        self.arrays = empty_arrays(groups[0].plan)
        self._lock = threading.Lock()

    def fetch(self, job: Job) -> Piece | None:
        return None

    def keep(self, job: Job, piece: Piece) -> None:
        group = self.groups[job.tranche.group]
        if piece.covers(group.checkpoints):
            with self._lock:
                place(self.arrays, group, job, piece)


class OnDisk:
    def __init__(self, folder: Folder, meter: Meter) -> None:
        self.folder, self.meter = folder, meter
        self.keep, self.advanced = folder.save, meter.advanced

    def fetch(self, job: Job) -> Piece | None:
        try:
            piece = self.folder.load(job)
        except DamagedPiece as damage:
            warnings.warn(str(damage), SweepWarning, stacklevel=1)
            return None
        group = self.meter.groups[job.tranche.group]
        checkpoints = group.checkpoints
        if piece is None or piece.has_passed(checkpoints):
            return None
        self.meter.found(job, min(piece.step, checkpoints[-1]))
        return piece
