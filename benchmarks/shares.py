"""Where the threads' time goes. A share of one sweep is steady even when the machine is not."""

import time
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import jaxgtd
from jaxgtd.engines.fused.engine import FusedBlock
from jaxgtd.engines.xla import XlaBlock
from jaxgtd.sweeps.readings import Gauge

_PARTS = {
    "updates (%)": [(FusedBlock, "advance"), (XlaBlock, "advance")],
    "metrics (%)": [(FusedBlock, "own"), (XlaBlock, "own"), (Gauge, "read")],
}


def _timed(function, times):
    def call(*args):
        began = time.perf_counter()
        try:
            return function(*args)
        finally:
            times.append(time.perf_counter() - began)

    return call


def shares(sweep, threads, device, repeats):
    """Return each part's share of threads × wall time, over all the repeats."""
    times = defaultdict(list)
    with ExitStack() as patches:
        for part, methods in _PARTS.items():
            for owner, name in methods:
                timed = _timed(getattr(owner, name), times[part])
                patches.enter_context(mock.patch.object(owner, name, timed))
        began = time.perf_counter()
        for _ in range(repeats):
            jaxgtd.run(sweep, threads=threads, device=device)
        whole = threads * (time.perf_counter() - began)
    found = {part: 100 * sum(spans) / whole for part, spans in times.items()}
    return {**found, "setting up or idle (%)": 100 - sum(found.values())}
