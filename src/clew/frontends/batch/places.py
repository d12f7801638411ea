"""A batch's course, which is the same wherever its tasks run."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from clew.app.tasks.spending import Budget, OutOfBudget
from clew.app.tasks.task import Result, Task
from clew.frontends.batch.report import Report
from clew.frontends.batch.results import Results


class Place(Protocol):
    jobs: int

    async def open(self) -> None: ...

    async def vet(self, task: Task) -> None:
        """Raises ClewError for a task that cannot run there."""

    def expect(self, task: Task) -> float:
        """Is told of each task that is to run, before any does. Returns what it has cost so far."""

    async def run(self, task: Task, budget: Budget) -> Result:
        """Goes on with the task if it was begun before."""

    async def forget(self, task: Task) -> None:
        """Its result is safe."""


async def run_missing(
    tasks: Iterable[Task], done: set[str], place: Place, budget: Budget, results: Results, report: Report
) -> None:
    for task in tasks:
        if str(task.id) in done:
            await place.forget(task)
    for task in tasks:
        if str(task.id) not in done and (cost := place.expect(task)):
            budget.open[task.key] = cost
    missing = (task for task in tasks if str(task.id) not in done)

    async def take_turns() -> None:
        for task in missing:
            try:
                result = await place.run(task, budget)
            except OutOfBudget:
                continue
            results.append(result)
            budget.settle(task.key, result.cost)
            report.announce(result)
            await place.forget(task)

    report.draw()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(place.jobs, report.missing)):
                group.create_task(take_turns())
    except ExceptionGroup as errors:  # never a task's own, but such as a full disk or a lost server
        raise errors.exceptions[0] from None
