"""How a submitter and its workers know that the other is still there, so that neither goes on alone for ever."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from clew.frontends import console
from clew.schema.failures import ClewError

ALONE_SECONDS = 3600


class Presence:
    """The submitter's side. Only it can add up a budget, so tasks under one go on only while it renews a lease."""

    def __init__(self, client: Client, queue: str, lease: str | None, seconds: float) -> None:
        self.lease = lease
        self._client, self._queue, self._seconds = client, queue, seconds
        self._turn, self._due = asyncio.Lock(), 0.0
        self._alone_since: float | None = None

    async def keep_up(self) -> None:
        """Every waiting task calls it, and one of them does what is due."""
        async with self._turn:
            if (now := time.monotonic()) >= self._due:
                await self._renew()
                await self._look_for_workers(now)
                self._due = now + self._seconds / 3

    async def _renew(self) -> None:
        """No worker takes this workflow, so it runs until its timeout, by the server's clock."""
        if self.lease:
            await self._client.start_workflow(
                "clew.lease",
                id=self.lease,
                task_queue=f"{self._queue}.leases",
                execution_timeout=timedelta(seconds=self._seconds),
                id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
            )

    async def _look_for_workers(self, now: float) -> None:
        question = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=self._queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # which a worker polls however busy it is
        )
        with suppress(RPCError):
            if (await self._client.workflow_service.describe_task_queue(question)).pollers:
                self._alone_since = None
            elif self._alone_since is None:
                self._alone_since = now
                console.tell(f"The queue {self._queue!r} has no worker. Start `clew worker` on each machine.")
            elif now - self._alone_since > ALONE_SECONDS:
                cause = f"The queue {self._queue!r} has had no worker for an hour."
                raise ClewError(cause, "Start one, and run the batch again.")


async def is_held(client: Client, lease: str) -> bool:
    """A worker that cannot reach Temporal cannot report its spending either."""
    with suppress(RPCError):
        return (await client.get_workflow_handle(lease).describe()).status == WorkflowExecutionStatus.RUNNING
    return False
