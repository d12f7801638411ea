"""Keys, addresses, homes and locales as people really have them."""

import os
import pwd
import subprocess
import sys

import pytest

from clew.app.home import Home
from clew.schema.failures import ClewError
from support.provider import APIS, Refusal
from support.provider_client import KEY
from support.running import notices
from support.toolbox import run_calls


async def reply(machine, **options):
    async with await machine.session(**options) as session:
        return await session.prompt("hi")


@pytest.mark.parametrize("given", [f"{KEY}\r\n", f'"{KEY}"', f"\ufeff'{KEY}' ", f"Bearer {KEY}\u200b"])
async def test_a_key_and_an_address_lose_what_came_along_with_them(machine, provider, given):
    machine.env |= {"OPENAI_API_KEY": given, "OPENAI_BASE_URL": f'"{provider.url}/v1/"\r'}
    assert (await reply(machine, model="openai")).text == "done"
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"
    Home(machine.home).store_key("openai", given)
    assert Home(machine.home).credentials.read() == {"openai": KEY}


@pytest.mark.parametrize("api", APIS)
async def test_a_whole_endpoint_serves_as_the_address_and_names_its_protocol(machine, provider, api):
    machine.configure(api)
    await reply(machine)
    path = provider.requests[0].path
    machine.configure(extra=f'[providers.pasted]\nbase_url = "{provider.url}{path}"')
    assert (await reply(machine, model="pasted/m")).text == "done"
    assert provider.requests[1].path == path


async def test_an_address_without_a_scheme_is_named_by_its_variable(machine):
    machine.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": machine.provider.url.removeprefix("http://")}
    assert "OPENAI_BASE_URL is not an http(s) address" in (await reply(machine, model="openai")).error_message


async def test_a_token_that_a_gateway_quotes_is_not_stored(machine, provider):
    machine.env |= {"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": provider.url}
    provider.decide = lambda request: Refusal(401, f"Bad token {KEY}")
    assert "Bad token [key]" in (await reply(machine, model="anthropic")).error_message
    assert KEY not in machine.journals[0].read_text()


@pytest.mark.parametrize("env", [{}, {"HOME": ""}])
def test_without_home_the_accounts_is_used_and_never_the_project(env, monkeypatch):
    assert str(Home.of_user(env).path) == os.path.realpath(f"{pwd.getpwuid(os.getuid()).pw_dir}/.clew")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(ClewError, match="Set HOME, or CLEW_HOME"):
        Home.of_user(env)


ODD_FILES = {
    "link": lambda path: path.symlink_to("gone.md"),
    "loop": lambda path: path.symlink_to(path.name),
    "pipe": os.mkfifo,
    "folder": os.mkdir,
    "device": lambda path: path.symlink_to(os.devnull),
    "large": lambda path: path.touch() or os.truncate(path, 17 << 20),
}


@pytest.mark.parametrize("kind", ODD_FILES)
async def test_settings_that_cannot_be_read_stop_the_start(machine, kind):
    (config := machine.home / "config.toml").unlink()
    ODD_FILES[kind](config)
    with pytest.raises(ClewError, match=f"Cannot read {config}"):
        await machine.session()


@pytest.mark.parametrize("kind", ODD_FILES)
async def test_other_files_that_cannot_be_read_are_named_and_the_rest_count(machine, provider, kind):
    names = ["AGENTS.md", "SYSTEM.md", "prompts/a.md", "skills/a/SKILL.md", "skills/b.md", "mcp.json"]
    paths = [machine.work / "AGENTS.override.md", *map(machine.home.joinpath, names)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        ODD_FILES[kind](path)
    (machine.work.parent / "AGENTS.md").write_text("THE RULE")
    async with await machine.session() as session:
        await session.prompt("hi")
    told = [text for source in ("setup", "templates", "skills", "mcp") for text in notices(session, source)]
    assert [path for path in paths if not any(str(path) in text for text in told)] == []
    assert "THE RULE" in provider.requests[0].system


def test_any_name_works_with_utf8_mode_forced_off(machine):
    machine.env |= {"PYTHONUTF8": "0", "LC_ALL": "C"}
    (project := machine.work / "项目").mkdir()
    machine.work = project
    write, grep = ("write", {"path": "日本/é", "content": "ü"}), ("grep", {"pattern": "ü"})
    results = run_calls(machine, write, grep, ("bash", {"command": "cat 日本/é; echo $PYTHONUTF8"}))
    assert results[1:] == ["日本/é:1: ü", "ü0"]
    assert "日本/é" in machine.run("undo").stdout and os.listdir(project) == []

    program = "import asyncio, clew; asyncio.run(clew.create_session())"
    embedded = subprocess.run([sys.executable, "-c", program], cwd=project, env=machine.env, capture_output=True)
    assert b"Start with PYTHONUTF8=1" in embedded.stderr
