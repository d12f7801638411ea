"""One turn's changes, as they happen."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import cached_property

from clew.features.undo.moves import moves_in
from clew.features.undo.reports import Reporter
from clew.features.undo.vault import MARK, VERSION, Mark, Vault
from clew.schema.entries import Custom
from clew.schema.events import Notice
from clew.schema.failures import ClewError
from clew.schema.text import well_formed
from clew.workspace.paths import real_path
from clew.workspace.shell.job import Job
from clew.workspace.snapshots.garbage import tidy
from clew.workspace.snapshots.log import Log
from clew.workspace.snapshots.recorder import HEARTBEAT, Recorder, Window
from clew.workspace.snapshots.store import Unsaved

_NO_END = 2**63
_PATIENCE = 1.0  # seconds that a command waits for a snapshot before the user is told why


class Recording:
    def __init__(self, vault: Vault) -> None:
        self._vault, self._api = vault, vault.api
        self._last = Mark.of(vault.journal.latest(MARK))
        self._older_jobs = set(self._api.shell.jobs.values())
        self._lock = asyncio.Lock()
        self._log: Log | None = None
        self._problem = ""
        self._marked = self._admitted = self._over = False
        self._preparing: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None  # from the first of a run of commands until its snapshot
        self._windows: list[Window] = []
        self._calls = 0
        self._since: int | None = None  # when the present window opened

    def anticipate(self) -> None:
        if not self._watching and (self._preparing is None or self._preparing.done()):
            self._preparing = asyncio.create_task(self._prepare())

    @asynccontextmanager
    async def command(self, line: str) -> AsyncIterator[None]:
        async with nullcontext() if self._watching else self._explaining(), self._lock:
            if not self._watching:
                await self._snapshot()
                self._mark()
                self._watching = asyncio.create_task(self._watch())
                self._windows = [(time.time_ns(),) * 2]
                await self._do(lambda: self._recorder.before_commands())
            if "mv" in line and (moves := list(moves_in(line, str(self._api.cwd)))):
                await self._do(lambda: self._recorder.before_moves(moves))
            self._mark()
            self._enter()
        try:
            yield
        finally:
            self._leave()

    @asynccontextmanager
    async def write(self, name: str) -> AsyncIterator[None]:
        path = os.fsencode(real_path(self._api.cwd, name))
        async with self._lock:
            windows = self._windows_so_far()
            self._enter()
            try:
                await self._do(lambda: self._recorder.before_write(path, windows))
                self._mark()
                yield
            finally:
                self._leave()
                await self._do(lambda: self._recorder.after_write())

    async def finish(self) -> None:
        self._over = True
        if self._preparing:
            await self._preparing
        async with self._lock:
            if self._watching:
                self._watching.cancel()
                await self._account()
        files, news = await self._vault.start(self._wrap_up)
        if self._marked:
            name = self._log.name if self._log else ""
            self._vault.jobs[name] = self._own_jobs()
            with suppress(ClewError):  # the first mark is enough for undo
                self._vault.journal.append(Custom(MARK, Mark(VERSION, name, files, self._problem)))
        for notice in news:
            self._api.session.listeners.post(notice)

    @asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        async def explain() -> None:
            await asyncio.sleep(_PATIENCE)
            text = "Saving this folder's files for undo before the command runs. Later turns save only what changed."
            await asyncio.shield(self._api.session.listeners.emit(Notice(self._api.name, text)))

        explanation = asyncio.create_task(explain())
        try:
            yield
        finally:
            explanation.cancel()

    @cached_property
    def _recorder(self) -> Recorder:
        if self._last and self._last.log and self._last.files is None:  # before its files change any further
            with suppress(Unsaved):
                self._vault.read(self._last.log)
        self._log = Log.create(self._vault.store, self._vault.root)
        return self._vault.recorder(self._log)

    async def _do(self, work: Callable[[], None]) -> None:
        """A store that cannot be written must not stop the work, which may be what frees the disk."""
        try:
            if not self._problem:
                await self._vault.run(work)
        except OSError as error:
            self._problem = well_formed(str(error.strerror or error))
            self._api.tell_user(f"Undo may miss this turn's changes from here on: {self._problem}.")

    async def _prepare(self) -> None:
        async with self._lock:
            if not self._watching:
                await self._snapshot()

    async def _snapshot(self) -> None:
        await self._do(lambda: self._recorder.prepare(lambda: self._over))

    def _mark(self) -> None:
        """No tool runs unrecorded until the journal says so, since the turn's last mark may never be written."""
        name = self._log.name if self._log else ""
        if not self._marked:
            self._vault.journal.append(Custom(MARK, Mark(VERSION, name)))
            self._marked = True
        if self._problem and not self._admitted:
            files = len(self._log.changes) if self._log else 0
            self._vault.journal.append(Custom(MARK, Mark(VERSION, name, files, self._problem)))
            self._admitted = True

    def _enter(self) -> None:
        self._calls += 1
        self._since = self._since or time.time_ns()

    def _leave(self) -> None:
        self._calls -= 1
        self._close_window()

    def _close_window(self) -> None:
        if self._since and not self._calls and not self._own_jobs():
            self._windows.append((self._since, time.time_ns()))
            self._since = None

    def _windows_so_far(self) -> list[Window]:
        return [*self._windows, (self._since, _NO_END)] if self._since else list(self._windows)

    def _own_jobs(self) -> list[Job]:
        return [job for job in self._api.shell.jobs.values() if job.running and job not in self._older_jobs]

    async def _watch(self) -> None:
        while not self._problem:
            await asyncio.sleep(HEARTBEAT)
            with suppress(OSError):
                os.utime(self._recorder.log.path)
            self._close_window()
            idle = (time.time_ns() - self._windows[-1][1]) / 1e9
            if not self._since and not self._lock.locked() and idle > self._recorder.pause:
                async with self._lock:
                    return await self._account()
        return None

    async def _account(self) -> None:
        self._watching, windows = None, self._windows_so_far()
        await self._do(lambda: self._recorder.after_commands(windows))

    def _wrap_up(self) -> tuple[int, list[Notice]]:
        """How many paths the log has changes for, and what to tell the user."""
        log, store, limits = self._log, self._vault.store, self._vault.limits
        if log is None:
            return 0, []
        news = []
        with suppress(OSError):  # the log is complete without any of this
            with log:
                news = [Notice("changes", text) for text in Reporter(store, self._vault.root).news(log.changes)]
                if not log.unfinished:
                    log.base.unlink(missing_ok=True)
                    if not (log.changes or log.remarks):
                        log.path.unlink()
            if tidy(store, limits):
                text = (
                    f"The snapshots of the last {limits.keep_days:g} days alone exceed max_store_mb. "
                    "Raise it, or lower keep_days, in [extensions.undo]."
                )
                news.append(Notice(self._api.name, text))
        return len({change.path for change in log.changes}) + bool(log.unfinished), news
