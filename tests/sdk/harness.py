"""Starts servers on loopback, and speaks to them with the SDKs or in plain HTTP."""

import http.client
import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import openai

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
PATIENCE = 120

RECITE = "[[]]"
TURN_START, THINK = 256, 258
SPECIALS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIALS += ["<tool_response>", "</tool_response>", "<|vision_start|>", "<|fault|>"]

EDIT = {
    "name": "edit",
    "description": "Edits a file.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string"}, "line": {"type": "integer"}, "tags": {"type": "array"}},
        "required": ["code"],
    },
}
CHAT_TOOLS = [{"type": "function", "function": EDIT}]
RESPONSES_TOOLS = [{"type": "function", **EDIT}]
MESSAGES_TOOLS = [{"name": "edit", "description": EDIT["description"], "input_schema": EDIT["parameters"]}]


def raw_script(text):
    """Prompt text that has the scripted model say `text`, starting inside its think block."""
    return f"[[{text.encode().hex()}]]"


def script(answer, thought=""):
    return raw_script(f"{thought}\n</think>\n\n{answer}")


def call(name="edit", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def spell(recited):
    """The text of a prompt that the scripted model has recited."""
    return b"".join(bytes([t]) if t < 256 else SPECIALS[t - 256].encode() for t in json.loads(recited)).decode()


def body_for(route, text, **more):
    """A request for any of the four routes."""
    key, value = {COMPLETIONS: ("prompt", text), RESPONSES: ("input", text)}.get(route, ("messages", [user(text)]))
    return {"model": "any", key: value, **more}


def events(response):
    """The JSON of each server-sent event."""
    for line in response:
        assert not line.startswith(b":"), "comments do not count as activity"
        if line.startswith(b"data: {"):
            yield json.loads(line[len("data: ") :])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, program, *arguments, key="none"):
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115 - it lives as long as the server
        command = [BINARIES / program, *map(str, arguments), *([] if "--port" in arguments else ["--port", "0"])]
        self.process = subprocess.Popen(command, stderr=self.log_file)
        wait_until(lambda: "ready at" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r"ready at http://127\.0\.0\.1:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        options = {"api_key": key, "max_retries": 0, "timeout": PATIENCE}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log, self.log

    @property
    def log(self):
        return Path(self.log_file.name).read_text()

    def peak_bytes(self):
        """The most memory that has been resident at once, the program's own code included."""
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def cpu_seconds(self):
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def cap_memory(self):
        """So that a fault ends the server and not the machine. Stacks count in full, however little of them is used."""
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def open(self, *arguments, **options):
        connection = self.send(*arguments, **options)
        response = connection.getresponse()
        connection.sock = None  # The response keeps the socket open, and closing it disconnects.
        return response

    def json(self, path, body=None, status=200, **options):
        with self.open(path, body, **options) as response:
            data = response.read()
        assert response.status == status, data
        return json.loads(data)

    def stream(self, path, body):
        with self.open(path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            return list(events(response))

    def chat(self, messages, **more):
        """The choice and the usage."""
        reply = self.json(CHAT, {"messages": messages, **more})
        return reply["choices"][0], reply["usage"]

    def status(self):
        return self.json("/status")

    def metric(self, name):
        with self.open("/metrics") as response:
            return float(re.search(rf"^strata_{re.escape(name)} (\S+)$", response.read().decode(), re.MULTILINE)[1])


def scripted(*arguments, **options):
    return Server("scripted-server", *arguments, **options)
