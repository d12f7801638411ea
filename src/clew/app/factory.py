"""The one place where a session is put together."""

import asyncio
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from clew.agent.session import AgentSession
from clew.app.confinement import Confinement, sandbox_policy
from clew.app.extensions import install_extensions
from clew.app.home import Home, dangling_links, expand
from clew.app.model_choice import choose_model, last_level, split_level
from clew.app.models import Models
from clew.app.prompt import system_sections
from clew.app.settings import Settings, load_settings
from clew.app.tool_choice import ToolChoice, offer_directly
from clew.app.trust import find_sources
from clew.extension.api import Extension, ExtensionAPI
from clew.extension.family import Family
from clew.extension.sources import Sources
from clew.journal.journal import Journal
from clew.schema.asker import Answer, Asker, Question
from clew.schema.events import Notice
from clew.schema.failures import ClewError
from clew.schema.models import Model, ThinkingLevel
from clew.schema.stream import StreamFn
from clew.schema.tools import Tool
from clew.workspace.paths import unnameable
from clew.workspace.permissions import Mode

# For a session that only runs commands, or whose user has yet to choose a model.
NO_MODEL = Model("", "", "openai-completions", "")


async def create_session(
    cwd: Path | str = ".",
    *,
    model: str | Model | None = None,
    thinking: ThinkingLevel | None = None,
    home: Path | None = None,
    project: bool = False,
    trust: bool = False,
    settings: Settings | None = None,
    env: Mapping[str, str] | None = None,
    journal: Journal | None = None,
    system_prompt: str | None = None,
    append_system_prompt: str | None = None,
    tools: Iterable[str | Tool[Any]] | None = None,
    extensions: Mapping[str, Extension] | None = None,
    permissions: Mode | None = None,
    allow: Iterable[str] = (),
    allow_network: bool = False,
    asker: Asker | None = None,
    stream: StreamFn | None = None,
) -> AgentSession:
    """A session in `cwd`. Close it when done, or use it in `async with`.

    By default it reads no settings, keys or instructions from disk, and leaves nothing there. `home` names Clew's
    folder, for config.toml, stored keys and saved sessions. `project` reads the AGENTS.md files, ~/.agents/skills,
    and the folder's `.clew` if the user has trusted it or `trust` is set. `tools` lists what is offered, by name or as
    a Tool. The session takes over `journal`, and closes it.
    """
    env = dict(os.environ if env is None else env)
    notices: list[str] = []
    async with AsyncExitStack() as resources:
        if journal:
            resources.callback(journal.close)
        cwd = _workspace(expand(str(cwd), env))
        folder = Home(expand(str(home), env) if home else _temporary_home(resources))
        sources = Sources((folder.path,) if home else ())
        if project:
            sources = await find_sources(cwd, folder, expand("~", env), asker, trust, notices.append)
        own = next((root for root in sources.roots if root != folder.path), None)
        settings = settings or load_settings([folder.config, *([own / "config.toml"] if own else [])])
        notices += [text for root in sources.roots for text in dangling_links(root)]
        journal = journal or Journal.create(cwd, folder.sessions if home else None)
        models = Models(settings, folder, env)
        resources.push_async_callback(models.client.close)

        model, level = split_level(model)
        sections = system_sections(cwd, folder.path, own, instructions=project, report=notices.append)
        sections |= {"base": system_prompt, "environment": ""} if system_prompt is not None else {}
        sections |= {"appended": append_system_prompt} if append_system_prompt is not None else {}
        fallbacks = [] if model is NO_MODEL else [await models.resolve(name) for name in settings.fallback_models]
        session = AgentSession(
            await choose_model(model, journal, models, notices.append),
            stream or models.client.stream,
            system_prompt=sections,
            thinking=thinking or level or last_level(journal) or settings.thinking,
            journal=journal,
            compaction=settings.compaction,
            retry=settings.retry,
            limits=settings.limits,
            fallbacks=fallbacks,
        )
        session.resources.push_async_exit(resources.pop_all())  # first in, so that they outlast the extensions'
        resources.push_async_callback(session.close)
        session.asker = asker and _one_at_a_time(asker)
        session.stays_open = False  # not before its caller has it
        if session.model.base_url.startswith("https:"):
            notices += models.client.transport.authorities.problems

        if settings.limits.max_cost and model is not NO_MODEL and not session.model.has_prices:
            notices.append(f"limits.max_cost cannot count {session.model.name}. Give it `prices`, or set max_steps.")
        policy = sandbox_policy(cwd, folder, settings.sandbox, env)
        policy = replace(policy, network=allow_network or policy.network, secret_env=models.key_variables)
        rules = replace(settings.permissions, mode=permissions or settings.permissions.mode)
        confinement = Confinement(session, policy, rules, allow, folder, env)
        guard, shell = confinement.permissions, confinement.shell
        session.resources.push_async_callback(shell.close)
        built_in = confinement.tools_for(shell, guard.is_secret)
        family = Family(settings.limits, fallbacks, built_in, confinement.shell_in, confinement.tools_for)
        guard.restrictions.append(family.restriction)

        choice = ToolChoice(tools)
        session.gate.add([*(tool for tool in built_in if choice.offers(tool.name)), *choice.given])
        api = ExtensionAPI("", session, cwd, folder.path, shell, guard, models, {}, choice.offers, env, sources, family)
        install_extensions(api, settings.extensions, extensions or {})
        choice.check([*session.gate.tools, *session.gate.shelf.entries])
        if model is not NO_MODEL:  # a command such as undo starts no server
            await offer_directly(session.gate, [*settings.direct_tools, *choice.names], notices.append)

        for text in notices:
            session.listeners.post(Notice("setup", text))
        resources.pop_all()
    session.stays_open = True
    return session


def _workspace(cwd: Path | str) -> Path:
    with suppress(OSError):
        if sys.getfilesystemencoding() == "ascii" and not (given := os.path.abspath(cwd)).isascii():
            raise unnameable(given, "ascii")
        if (folder := Path(cwd).resolve()).is_dir():
            return folder
    raise ClewError(f"The folder {cwd} does not exist.", "Start in one that does.")


def _one_at_a_time(asker: Asker) -> Asker:
    """Parallel calls and sub-agents ask together, and the answer to one must not be taken for another's."""
    turn = asyncio.Lock()

    async def ask(question: Question) -> Answer:
        async with turn:
            return await asker(question)

    return ask


def _temporary_home(resources: AsyncExitStack) -> Path:
    from tempfile import TemporaryDirectory  # slow to import, and the command line never needs it

    return Path(resources.enter_context(TemporaryDirectory(prefix="clew-", ignore_cleanup_errors=True)))
