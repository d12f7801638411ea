"""A language server that pushes its diagnostics, and misbehaves when asked about the words `crash` and `hang`."""

import json
import os
import sys

texts, heard = {}, []


def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.flush()


def publish(document, text):
    texts[document["uri"]] = lines = text.split("\n")
    found = [
        {"range": {"start": {"line": number, "character": 0}}, "message": line}
        for number, line in enumerate(lines)
        if "bad" in line or (line.startswith("needs ") and not os.path.exists(line.split()[1]))
    ]
    if "silence" not in text:
        send(method="textDocument/publishDiagnostics", params={**document, "diagnostics": found})


def hover(word):
    if word == "crash":
        sys.exit("out of cheese")
    if word == "heard":
        return json.dumps(heard)
    if word == "huge":
        print("Content-Length: 999999999\r\n\r", flush=True)
    if word == "confined":
        return f"writable={os.access('.', os.W_OK) and tried()} key={'OPENAI_API_KEY' in os.environ}"
    return word


def renamed(document, name):
    """Each line that says `old` is a change of its own, and the first comes twice."""
    numbers = [number for number, line in enumerate(texts[document["uri"]]) if line == "old"]
    ranges = [{"start": {"line": n, "character": 0}, "end": {"line": n, "character": 3}} for n in numbers + numbers[:1]]
    return [{"textDocument": document, "edits": [{"range": each, "newText": name}]} for each in ranges]


def tried():
    try:
        open("written", "w").close()
    except OSError:
        return False
    return True


while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split(b":")[1])))
    params = message.get("params")
    match message.get("method"):
        case "initialize":
            send(id=message["id"], result={"capabilities": {"textDocumentSync": {"save": {"includeText": True}}}})
            send(id="odd", method="$/odd")
        case None | "workspace/didChangeConfiguration" | "textDocument/didSave":
            heard.append(params or message["error"]["code"])
        case "shutdown" if "params" not in message:
            send(id=message["id"], result=None)
        case "exit":
            open("exited", "w").close()
            break
        case "textDocument/rename":
            send(id=message["id"], result={"documentChanges": renamed(params["textDocument"], params["newName"])})
        case "textDocument/didOpen":
            publish(params["textDocument"], params["textDocument"].pop("text"))
        case "textDocument/didChange":
            publish(params["textDocument"], params["contentChanges"][0]["text"])
        case "textDocument/hover":
            if (word := texts[params["textDocument"]["uri"]][params["position"]["line"]]) != "hang":
                send(id=message["id"], result={"contents": hover(word)})
        case _ if "id" in message:
            send(id=message["id"], error={"code": -32601, "message": "no"})
