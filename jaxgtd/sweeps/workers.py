"""Running blocks on this machine's cores and devices."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, Protocol

import jax
from threadpoolctl import threadpool_limits

from jaxgtd.errors import InputError
from jaxgtd.sweeps.blocks import Job, Piece, work
from jaxgtd.sweeps.groups import Group
from jaxgtd.values import choice, count

# An unfinished block is handed back to be saved this often.
SAVE_SECONDS = 20.0


class Keeper(Protocol):
    """Where pieces come from and go to. Its methods are called from several threads."""

    def fetch(self, job: Job) -> Piece | None: ...

    def keep(self, job: Job, piece: Piece) -> None: ...

    def advanced(self, job: Job, steps: int) -> None: ...


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's idle threads spin beside the engines, and their number can change an answer's bits."""
    with threadpool_limits(1, "blas"):
        yield


def find_devices(kind: str | None) -> list[Any]:
    """Return the local devices of a kind; by default a GPU if JAX has one."""
    if kind is None:
        return jax.local_devices()
    kind = choice("device", kind, ("cpu", "gpu"))
    try:
        return jax.local_devices(backend=kind)
    except RuntimeError:
        raise InputError(
            f'device {kind} was asked for, but JAX finds none. A GPU needs "jaxgtd[cuda]".'
        ) from None


def worker_count(devices: list[Any], threads: int | None) -> int:
    if threads is not None:
        return count("threads", threads, most=4096)
    if devices[0].platform != "cpu":
        return 2 * len(devices)  # one measures a checkpoint on the host while the other computes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(cores or 1, len(devices))


def leg(
    group: Group, job: Job, piece: Piece | None, device: Any, report: Callable[[int], bool]
) -> Piece:
    """Carry a block on until it is time to save it."""
    due = time.monotonic() + SAVE_SECONDS
    return work(group, job, piece, device, lambda steps: report(steps) or time.monotonic() > due)


def run_locally(
    groups: list[Group], jobs: Iterable[Job], keeper: Keeper, devices: list[Any], workers: int
) -> None:
    """Finish every job. On Ctrl-C or an error, each thread first hands in what it has."""
    queue, taking, stop = iter(jobs), threading.Lock(), threading.Event()

    def finish(job: Job, device: Any) -> None:
        def report(steps: int) -> bool:
            keeper.advanced(job, steps)
            return stop.is_set()

        group, piece = groups[job.tranche.group], keeper.fetch(job)
        while not stop.is_set() and not (piece and piece.covers(group.checkpoints)):
            piece = leg(group, job, piece, device, report)
            keeper.keep(job, piece)

    def serve(device: Any) -> None:
        while not stop.is_set():
            with taking:
                job = next(queue, None)
            if job is None:
                return
            finish(job, device)

    with ThreadPoolExecutor(workers, "jaxgtd") as pool:
        try:
            futures = [pool.submit(serve, devices[i % len(devices)]) for i in range(workers)]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        future.result()
