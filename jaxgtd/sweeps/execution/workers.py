"""Running blocks on this machine's cores and devices."""

import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from jaxgtd.sweeps.execution.advancing import advance, segment
from jaxgtd.sweeps.execution.devices import DevicePool
from jaxgtd.sweeps.execution.stores import ResultStore
from jaxgtd.sweeps.planning.blocks import Job
from jaxgtd.sweeps.planning.groups import Group


def run_locally(
    groups: list[Group], jobs: Iterable[Job], store: ResultStore, devices: DevicePool, workers: int
) -> None:
    """Finish every job. On Ctrl-C or an error, each thread first hands in what it has."""
    queue, taking, stop = iter(jobs), threading.Lock(), threading.Event()

    def finish(job: Job, device: Any) -> None:
        def report(steps: int) -> bool:
            store.progress.advanced(job, steps)
            return stop.is_set()

        group, piece = groups[job.seed_range.group], store.fetch(job)
        while not stop.is_set() and not (piece and piece.covers(job.checkpoints)):
            if store.saves_state:
                piece = segment(group, job, piece, device, report)
            else:
                piece = advance(group, job, piece, device, report, with_state=False)
            store.keep(job, piece)

    def serve() -> None:
        while not stop.is_set():
            with taking:
                job = next(queue, None)
            if job is None:
                return
            with devices.borrowed() as device:
                finish(job, device)

    with ThreadPoolExecutor(workers, "jaxgtd") as pool:
        try:
            futures = [pool.submit(serve) for _ in range(workers)]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        future.result()
