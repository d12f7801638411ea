"""The session that an interactive frontend is on, and the way to another."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from clew.agent.listeners import Listener
from clew.agent.session import AgentSession
from clew.app.home import Home
from clew.journal.directory import find_session
from clew.journal.journal import Journal


class Host:
    """`start` makes a session on a journal. If that fails, the present session stays as it is."""

    def __init__(
        self, session: AgentSession, start: Callable[[Journal], Awaitable[AgentSession]], home: Home, cwd: Path
    ) -> None:
        self.session, self._start, self._home, self._cwd = session, start, home, cwd
        self._listeners: list[Listener] = []

    def subscribe(self, listener: Listener) -> None:
        """To this session and each later one."""
        self._listeners.append(listener)
        self.session.subscribe(listener)

    async def new(self, parent: Path | None = None) -> None:
        await self._carry_over(Journal.create(self._cwd, self._root, parent))

    async def branch(self, leaf: str | None) -> None:
        """To a copy of the path to an entry. A session that is not saved gets a copy that is not."""
        await self._carry_over(self.session.journal.branched_session(self._root, leaf))

    async def enter_copy(self, path: str) -> None:
        """To what the `fork` command has made."""
        await self._carry_over(Journal.open(Path(path)))

    @property
    def _root(self) -> Path | None:
        return self._home.sessions if self.session.journal.path else None

    async def _carry_over(self, journal: Journal) -> None:
        """Keeps the model and the thinking level."""
        old = self.session
        await self.switch(journal)
        self.session.model, self.session.thinking = old.model, old.thinking

    async def resume(self, reference: str) -> None:
        """Takes a path or an id."""
        path = find_session(self._home.sessions, reference)
        if path.resolve() != self.session.journal.path:
            await self.switch(Journal.open(path))

    async def switch(self, journal: Journal) -> None:
        session = await self._start(journal)
        if session.permissions and self.session.permissions:  # a stricter mode that the user chose must not lapse
            session.permissions.mode = self.session.permissions.mode
        await self.session.close()
        self.session = session
        for listener in self._listeners:
            session.subscribe(listener)
