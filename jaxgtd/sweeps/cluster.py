"""Running blocks on a Dask cluster. Workers get the description and compile for themselves."""

import copy
import functools
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxgtd.errors import InputError
from jaxgtd.sweeps.blocks import Job, Piece
from jaxgtd.sweeps.description import read_description
from jaxgtd.sweeps.groups import Group, find_groups
from jaxgtd.sweeps.identity import difference, identity
from jaxgtd.sweeps.plan import Plan
from jaxgtd.sweeps.workers import Keeper, find_devices, leg, one_blas_thread
from jaxgtd.values import shown

_CONNECT_SECONDS = 10
_RETRIES = 2

_planning = threading.Lock()
_planned: dict[str, list[Group]] = {}


class Order(NamedTuple):
    """What a worker needs to rebuild the sweep."""

    token: str
    description: bytes  # pickled by the client for its own workers; never read from a file
    identity: dict[str, str]
    steps: tuple[int, ...]
    device: str


@one_blas_thread()
def _groups(order: Order) -> list[Group]:
    import cloudpickle

    with _planning:
        if order.token not in _planned:
            plan = Plan(read_description(*cloudpickle.loads(order.description)))
            if found := difference(order.identity, identity(plan)):
                raise InputError(f"its copy of the sweep differs: {found}.")
            plan.steps = order.steps
            _planned.clear()
            _planned[order.token] = find_groups(plan)
        return _planned[order.token]


def _fault(order: Order) -> str | None:
    try:
        find_devices(order.device)
        _groups(order)
    except Exception as error:  # unpickling a user's class can raise anything
        return str(error)
    return None


@one_blas_thread()
def _leg(order: Order, job: Job, piece: Piece | None) -> Piece:
    group = _groups(order)[job.tranche.group]
    # A retry must start from the piece as it was sent.
    return leg(group, job, copy.deepcopy(piece), find_devices(order.device)[0], lambda _: False)


@contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """Yield a client: the one given, or a new one for an address."""
    if not isinstance(scheduler, str):
        if not hasattr(scheduler, "submit"):
            raise InputError(
                f"scheduler must be an address or a Dask client, not {shown(scheduler)}."
            )
        yield scheduler
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError('Dask is not installed: pip install "jaxgtd[dask]".') from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        yield client


def order_for(plan: Plan, device: str) -> Order:
    import cloudpickle

    given = plan.description
    try:
        description = cloudpickle.dumps((given.given, given.origin, given.folder))
    except Exception as error:  # as above
        raise InputError(
            f"the sweep holds an object that cannot be sent to a worker: {error}"
        ) from None
    return Order(uuid.uuid4().hex, description, identity(plan), plan.steps, device)


def check_workers(client: Any, order: Order) -> None:
    """Refuse a sweep that some worker cannot rebuild. With no worker yet, wait for the first."""
    client.wait_for_workers(1)
    for address, fault in client.run(_fault, order, on_error="return").items():
        if fault is not None:
            raise InputError(
                f"the worker at {address} cannot run this sweep: {fault} Workers need the same "
                "jaxgtd, and the sweep's files and modules at the same paths."
            )


def run_on_cluster(
    client: Any, order: Order, groups: list[Group], jobs: Iterable[Job], keeper: Keeper
) -> None:
    """Keep the workers busy with legs of blocks, and hand each piece to `keeper`."""
    from distributed import KilledWorker, as_completed
    from distributed.client import FutureCancelledError
    from distributed.comm import CommClosedError

    queue, pending = iter(jobs), as_completed(loop=client.loop)
    running: dict[Any, tuple[Job, int]] = {}
    # A task's result, unlike scattered data, is made again if the worker that held it dies.
    shared = client.submit(Order._make, list(order), key=f"jaxgtd-sweep-{order.token}")

    def submit(job: Job, piece: Piece | None) -> None:
        group = groups[job.tranche.group]
        if not (piece and piece.covers(group.checkpoints)):
            call = functools.partial(_leg, job=job, piece=piece)
            key = f"jaxgtd-{order.token}-{job.name}-{piece.step if piece else 0}"
            future = client.submit(call, shared, key=key, retries=_RETRIES)
            running[future] = job, piece.step if piece else 0
            pending.add(future)

    def fill() -> None:
        room = 2 * max(1, sum(client.nthreads().values()))
        while len(running) < room and (job := next(queue, None)) is not None:
            submit(job, keeper.fetch(job))

    try:
        fill()
        for future in pending:
            (job, before), piece = running.pop(future), future.result()
            future.release()
            keeper.advanced(job, piece.step - before)
            keeper.keep(job, piece)
            submit(job, piece)
            fill()
    except (KilledWorker, CommClosedError, FutureCancelledError) as error:
        raise InputError(f"the Dask cluster failed, but what was saved is kept: {error}") from None
    finally:
        client.cancel([shared, *running])
