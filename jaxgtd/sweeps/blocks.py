"""Blocks of runs: the unit of work, of saving and of resuming."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgtd import engines
from jaxgtd.engines.program import Block
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.sweeps.groups import Group
from jaxgtd.sweeps.readings import Gauge, sums

# An engine returns to Python about this often, so that Ctrl-C is heard.
_SPAN_SECONDS = 0.1
_FIRST_SPAN_WORK = 2**22


class Tranche(NamedTuple):
    """A range of a group's seeds, with the engine and block shape that it always uses."""

    group: int
    first_seed: int
    stop_seed: int
    engine: str
    reason: str
    shape: tuple[int, int]


class Job(NamedTuple):
    tranche: Tranche
    first_row: int
    first_stream: int

    @property
    def name(self) -> str:
        group, first, stop, _, _, (down, across) = self.tranche
        return f"{group}-{first}-{stop}-{down}x{across}-{self.first_row}-{self.first_stream}"

    def extent(self, group: Group) -> tuple[int, int]:
        """Return how many of the block's settings and streams are real. The rest are padding."""
        (down, across), seeds = self.tranche.shape, self.tranche.stop_seed - self.tranche.first_seed
        streams = len(group.cells[0]) * seeds
        return min(down, len(group.cells) - self.first_row), min(
            across, streams - self.first_stream
        )

    def members(self, group: Group) -> tuple[Ints, Ints, Ints]:
        """Return each setting's row and each stream's column and seed. Padding is a repeat."""
        tranche, (down, across) = self.tranche, self.extent(group)
        rows = self.first_row + np.minimum(np.arange(tranche.shape[0]), down - 1)
        streams = self.first_stream + np.minimum(np.arange(tranche.shape[1]), across - 1)
        columns, seeds = np.divmod(streams, tranche.stop_seed - tranche.first_seed)
        return rows, columns, tranche.first_seed + seeds


def jobs_of(tranche: Tranche, group: Group) -> Iterator[Job]:
    streams = len(group.cells[0]) * (tranche.stop_seed - tranche.first_seed)
    for row in range(0, len(group.cells), tranche.shape[0]):
        for stream in range(0, streams, tranche.shape[1]):
            yield Job(tranche, row, stream)


def new_tranche(index: int, group: Group, seeds: range, requested: str, device: Any) -> Tranche:
    streams = len(group.cells[0]) * len(seeds)
    grid = len(group.cells), streams, group.first.steps, group.bytes_per_run
    with group.precision():
        likely = "fused" if device.platform == "cpu" and requested != "xla" else "xla"
        example = group.example(engines.block_shape(likely, device, *grid))
        name, reason = engines.choose(group.program, *example, requested, device)
    return Tranche(
        index, seeds.start, seeds.stop, name, reason, engines.block_shape(name, device, *grid)
    )


@dataclass
class Piece:
    """All that a block has done so far."""

    step: int
    carry: list[np.ndarray]
    diverged_at: Ints  # −1 for a run that is still finite
    readings: dict[int, dict[str, Floats]] = field(default_factory=dict)
    # For a tail average: the running sums halfway to each checkpoint still to come.
    halves: dict[int, list[Floats]] = field(default_factory=dict)

    def covers(self, checkpoints: tuple[int, ...]) -> bool:
        return checkpoints[-1] in self.readings

    def has_passed(self, checkpoints: tuple[int, ...]) -> bool:
        """Whether it went by one of them unmeasured, on the way to a horizon since given up."""
        return any(step < self.step and step not in self.readings for step in checkpoints)


def load_block(group: Group, job: Job, piece: Piece | None, device: Any) -> tuple[Block, Gauge]:
    """Return a job's runs on the device, at their start or where `piece` left them."""
    rows, columns, seeds = job.members(group)
    inputs = group.inputs(rows, columns, seeds)
    if piece is None:
        carry = group.start(inputs, rows, columns)
    else:
        carry = jax.tree.unflatten(jax.tree.structure(group.one_run), piece.carry)
    engine = engines.build(job.tranche.engine, group.program, inputs, carry, device)
    return engine.load(inputs, carry), Gauge(group, inputs, rows, columns)


def work(
    group: Group, job: Job, piece: Piece | None, device: Any, report: Callable[[int], bool]
) -> Piece:
    """Carry a block on until it is done, or until `report` returns True.

    `report` is told the steps made since it was last called.
    """
    checkpoints = group.checkpoints
    tail = group.first.algorithm.average == "tail"
    wanted, halves = set(checkpoints), {step // 2 for step in checkpoints} if tail else set()
    with group.precision():
        block, gauge = load_block(group, job, piece, device)
        piece = piece or Piece(0, [], np.full(job.tranche.shape, -1))
        span = max(1, _FIRST_SPAN_WORK // (math.prod(job.tranche.shape) * group.first.features))
        paused = False
        for stop in sorted(step for step in wanted | halves if step >= piece.step):
            while piece.step < stop and not paused:
                steps, began = min(span, stop - piece.step), time.perf_counter()
                block.advance(piece.step, piece.step + steps)
                piece.step += steps
                affordable = steps * _SPAN_SECONDS / max(time.perf_counter() - began, 1e-6)
                if steps == span or affordable > span:
                    span = max(1, int(min(affordable, 8 * span)))
                paused = report(steps)
            if piece.step < stop:
                break
            if stop not in piece.readings:
                _record(piece, gauge, block.own(), stop in wanted, stop in halves, tail)
                due = {step // 2 for step in checkpoints if step > stop} if tail else set()
                piece.halves = {half: kept for half, kept in piece.halves.items() if half in due}
        piece.carry = jax.tree.leaves(block.carry())
    return piece


def _record(
    piece: Piece, gauge: Gauge, own: Any, measured: bool, halfway: bool, tail: bool
) -> None:
    if halfway:
        piece.halves[piece.step] = jax.tree.leaves(sums(own.average))
    if not measured:
        return
    skipped = None
    if tail:
        skipped = jax.tree.unflatten(
            jax.tree.structure(own.average.total), piece.halves[piece.step // 2]
        )
    before = piece.diverged_at >= 0
    piece.readings[piece.step], diverged = gauge.read(own, before, skipped)
    piece.diverged_at = np.where(diverged & ~before, piece.step, piece.diverged_at)
