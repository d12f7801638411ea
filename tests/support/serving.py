"""`clew serve` as a real process, and a client for it."""

import json
from contextlib import contextmanager
from io import BytesIO

import httpx
from PIL import Image

TOKEN = "a-token-for-tests"


class Served:
    def __init__(self, machine, url, token=TOKEN, process=None):
        self.machine, self.url, self.process = machine, url, process
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)

    def session(self, session_id=None):
        if session_id is None:
            created = self.http.post("/v1/sessions", json={"cwd": str(self.machine.work)})
            assert created.status_code == 201, created.text
            session_id = created.json()["id"]
        return Remote(self.http, session_id)


class Remote:
    def __init__(self, http, session_id):
        self.http, self.id, self.path = http, session_id, f"/v1/sessions/{session_id}"

    def post(self, route, /, **body):
        return self.http.post(f"{self.path}/{route}", json=body)

    def get(self, route=""):
        return self.http.get(f"{self.path}/{route}".rstrip("/")).raise_for_status().json()

    def say(self, text):
        return self.post("prompt", text=text, wait=True).raise_for_status().json()["text"]

    @property
    def prompts(self):
        return [each["content"][0]["text"] for each in self.get("messages")["messages"] if each["role"] == "user"]

    @contextmanager
    def events(self, after=None):
        """Gives an iterator of (id, event)."""
        headers = {} if after is None else {"last-event-id": str(after)}
        with self.http.stream("GET", f"{self.path}/events", headers=headers) as response:
            yield _parse(response.raise_for_status().iter_lines())


def _parse(lines):
    for line in lines:
        if line.startswith("id: "):
            number = int(line[4:])
        elif line.startswith("data: "):
            yield number, json.loads(line[6:])


def through(events, kind):
    """The events up to and with the first of this type."""
    seen = []
    for pair in events:
        seen.append(pair)
        if pair[1]["type"] == kind:
            return seen
    raise AssertionError(f"the stream ended before {kind}")


def png():
    Image.new("RGB", (4, 4)).save(data := BytesIO(), "PNG")
    return data.getvalue()


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@contextmanager
def serving(machine, *arguments, token=TOKEN):
    """With no token given, the server makes its own."""
    machine.env["CLEW_SERVER_TOKEN"] = token or ""
    with machine.start("serve", "--port", 0, *arguments) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            served = Served(machine, url, token or (machine.home / "server-token").read_text().strip(), process)
            with served.http:
                yield served
        finally:
            process.terminate()
            errors = process.communicate(timeout=30)[1]
    assert "Traceback" not in errors, errors
