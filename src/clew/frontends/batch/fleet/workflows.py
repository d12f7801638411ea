"""All that Temporal sees of a batch."""

from datetime import timedelta

from msgspec import Struct
from temporalio import workflow
from temporalio.common import RetryPolicy

from clew.app.tasks.task import Task

RUN_TASK = "clew.run_task"
ATTEMPTS = 10  # a task's own failure is a result, so each retry stands for a lost or stopped worker
HEARTBEAT_SECONDS = 5  # at most, between two that reach the server
PARCEL_BYTES = 500_000  # Temporal warns of a payload of 512 KiB, and refuses one of 2 MiB


class Order(Struct, frozen=True):
    task: Task
    batch: str
    budget: float | None  # what the other tasks had left of the batch's
    cost: float  # of its work before the batch was last stopped
    lease: str | None = None  # under a budget, the workflow that runs for as long as the submitter lives


class Delivery(Struct, frozen=True):
    """A result as JSON. What would not fit a payload comes first, in parcels."""

    parcels: list[str]
    rest: bytes


@workflow.defn(name="clew.task", sandboxed=False)
class TaskWorkflow:
    @workflow.run
    async def run(self, order: bytes, worker_timeout: float) -> bytes:
        delivery: bytes = await workflow.execute_activity(
            RUN_TASK,
            order,
            result_type=bytes,
            start_to_close_timeout=timedelta(days=90),  # a task has its own timeout
            heartbeat_timeout=timedelta(seconds=worker_timeout),
            retry_policy=RetryPolicy(maximum_attempts=ATTEMPTS, maximum_interval=timedelta(seconds=10)),
        )
        return delivery


@workflow.defn(name="clew.parcel", sandboxed=False)
class Parcel:
    """Holds part of a large result in a history of its own, so that a fleet needs no shared storage."""

    @workflow.run
    async def run(self, content: bytes) -> bytes:
        return content
