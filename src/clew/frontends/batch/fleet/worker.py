"""Takes tasks from Temporal and runs them on this machine, with this machine's keys and settings."""

import asyncio
import signal
import time
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import msgspec
from msgspec.structs import replace
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from clew.app.tasks.folders import locked
from clew.app.tasks.room import OutOfRoom
from clew.app.tasks.runner import Runner
from clew.app.tasks.sessions import Sessions
from clew.app.tasks.spending import Budget, Meter, OutOfBudget
from clew.app.tasks.task import Task, digest
from clew.frontends import console
from clew.frontends.batch.fleet.connection import connect
from clew.frontends.batch.fleet.presence import is_held
from clew.frontends.batch.fleet.workflows import (
    HEARTBEAT_SECONDS,
    PARCEL_BYTES,
    RUN_TASK,
    Delivery,
    Order,
    Parcel,
    TaskWorkflow,
)
from clew.frontends.batch_options import JOBS
from clew.schema.messages import NO_USAGE, Cost, Usage

_KEPT_SECONDS = 7 * 24 * 3600
_SWEEP_SECONDS = 3600
_LEAVE_SECONDS = 20
_EXPECTED = ApplicationErrorCategory.BENIGN  # the library logs no traceback for it


async def serve(options: Namespace, sessions: Sessions) -> None:
    await sessions.try_options()
    if options.model:
        await sessions.try_model(Task("", ""), priced=False)
    bench, jobs = Bench(sessions), options.jobs or JOBS
    worker = Worker(
        await connect(options.temporal, logs=True),
        task_queue=options.queue,
        workflows=[TaskWorkflow, Parcel],
        activities=[bench.run_task],
        max_concurrent_activities=jobs,
        max_cached_workflows=0,  # a replay takes no time, and so nothing waits for this worker once it is gone
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        # Temporal limits open polls, and tasks last so long that one poll keeps a worker full.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
    )
    async with worker:
        console.tell(f"Taking up to {jobs} tasks at a time from the queue {options.queue!r}.")
        try:
            while not bench.fault.done():
                await bench.sweep()
                await asyncio.wait([bench.fault], timeout=_SWEEP_SECONDS)
        except asyncio.CancelledError:
            # Taking leave of a server that is down never ends. A second signal ends the process.
            asyncio.get_running_loop().call_later(_LEAVE_SECONDS, signal.raise_signal, signal.SIGTERM)
            raise
    raise bench.fault.result()


class Bench:
    def __init__(self, sessions: Sessions) -> None:
        self._root = sessions.home.path / "batches/worker"
        self._runner = Runner(sessions, self._root)
        # It ends the worker, which would otherwise take task after task and use up their attempts.
        self.fault: asyncio.Future[OutOfRoom] = asyncio.get_running_loop().create_future()

    @activity.defn(name=RUN_TASK)
    async def run_task(self, payload: bytes) -> bytes:
        order, info = msgspec.json.decode(payload, type=Order), activity.info()
        folder = self._root / digest(info.workflow_id)
        lost = replace(NO_USAGE, cost=Cost(total=order.cost))
        lost = msgspec.json.decode(info.heartbeat_details[0], type=Usage) if info.heartbeat_details else lost
        meter: Meter | None = None

        async def beat() -> None:
            while True:
                activity.heartbeat(msgspec.json.encode(meter.usage if meter else lost))
                await asyncio.sleep(0.25)  # the library sends only as many as are needed

        budget, chores = Budget(order.budget), [asyncio.create_task(beat())]
        try:
            if order.lease:
                if not await is_held(activity.client(), order.lease):
                    raise OutOfBudget
                chores.append(asyncio.create_task(_spend_while_held(order.lease, budget)))
            async with locked(folder):  # workers may share a home, and an earlier attempt may still be alive
                meter = Meter(order.task, folder, budget, lost)
                result = await self._runner.run(meter, order.batch)
                console.tell(" ".join(f"{result.status} {str(result.id)[:200]}".split()))
                data = msgspec.json.encode(result)
                for key in self._runner.sessions.keys(order.task):  # a task may have come upon one
                    data = data.replace(msgspec.json.encode(key)[1:-1], b"[key]")
                delivery = await _deliver(data)
                await self._runner.forget(folder)
                return delivery
        except OutOfBudget as error:
            cost = (meter.usage if meter else lost).cost.total
            raise ApplicationError(
                str(error), cost, type=OutOfBudget.__name__, non_retryable=True, category=_EXPECTED
            ) from None
        except OutOfRoom as error:
            if not self.fault.done():
                self.fault.set_result(error)
            # The pause lets this worker leave, so that the next attempt goes to another.
            pause = timedelta(seconds=HEARTBEAT_SECONDS)
            raise ApplicationError(str(error), next_retry_delay=pause, category=_EXPECTED) from None
        finally:
            for chore in chores:
                chore.cancel()

    async def sweep(self) -> None:
        """A worker never learns that a batch has ended, or that another worker has finished its interrupted task."""
        for folder in self._root.glob("*"):
            with suppress(FileNotFoundError):
                if _age(folder) > _KEPT_SECONDS:
                    await self._runner.forget(folder)


async def _spend_while_held(lease: str, budget: Budget) -> None:
    pause = (activity.info().heartbeat_timeout or timedelta()).total_seconds() / 2
    await asyncio.sleep(pause)
    while await is_held(activity.client(), lease):
        await asyncio.sleep(pause)
    budget.limit = 0


async def _deliver(data: bytes) -> bytes:
    info, parcels = activity.info(), []
    whole = len(data) - len(data) % PARCEL_BYTES
    for start in range(0, whole, PARCEL_BYTES):
        parcels.append(f"{info.workflow_id}/{info.workflow_run_id}/{info.attempt}/{start // PARCEL_BYTES}")
        content = data[start : start + PARCEL_BYTES]
        await activity.client().execute_workflow(Parcel.run, content, id=parcels[-1], task_queue=info.task_queue)
    return msgspec.msgpack.encode(Delivery(parcels, data[whole:]))


def _age(folder: Path) -> float:
    return time.time() - folder.stat().st_mtime
