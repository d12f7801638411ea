"""Tasks on this machine, all in one process."""

import os
from argparse import Namespace
from collections import Counter
from pathlib import Path

from clew.app.tasks.runner import Runner
from clew.app.tasks.sessions import Sessions
from clew.app.tasks.sources import require_source
from clew.app.tasks.spending import Budget, Meter, OutOfBudget, spent_in
from clew.app.tasks.task import Result, Task
from clew.frontends.batch_options import JOBS
from clew.schema.failures import ClewError


class ThisMachine:
    def __init__(self, options: Namespace, sessions: Sessions, folder: Path) -> None:
        self.jobs: int = options.jobs or JOBS
        self._sessions, self._folder, self._has_budget = sessions, folder, options.budget is not None
        self._runner, self._batch = Runner(sessions, folder / "sources"), os.urandom(8).hex()
        self._verdicts: dict[object, ClewError | None] = {}
        self._users: Counter[object] = Counter()  # of each source, the tasks that have no result yet

    async def open(self) -> None:
        await self._sessions.try_options()

    async def vet(self, task: Task) -> None:
        require_source(task)
        priced = self._has_budget or task.max_cost is not None
        if (kind := (task.model, priced, self._sessions.config_files(task))) not in self._verdicts:
            self._verdicts[kind] = None
            try:
                await self._sessions.try_model(task, priced=priced)
            except ClewError as error:
                self._verdicts[kind] = error
        if verdict := self._verdicts[kind]:
            raise verdict.with_traceback(None)

    def expect(self, task: Task) -> float:
        self._sessions.guard(task)
        self._users[task.cwd, task.repo] += 1
        return spent.usage.cost.total if (spent := spent_in(self._folder / task.key)) else 0

    async def run(self, task: Task, budget: Budget) -> Result:
        if budget.exhausted and task.key not in budget.open:  # one that was begun may need no further request
            raise OutOfBudget
        return await self._runner.run(Meter(task, self._folder / task.key, budget), self._batch)

    async def forget(self, task: Task) -> None:
        await self._runner.forget(self._folder / task.key)
        if (source := (task.cwd, task.repo)) in self._users:
            self._users[source] -= 1
            if not self._users[source]:  # or a batch over many repositories would hold them all
                await self._runner.forget_source(task, self._batch)
