"""A server that a benchmark starts on this machine, and completions of the benchmark's stream from it."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tools.tokens import SEQUENCE_SPACING, stream


@dataclass(frozen=True)
class Completion:
    seconds: float
    # Of the prompt, those that were not cached.
    tokens_read: int
    tokens_generated: int


@dataclass(frozen=True)
class Server:
    port: int
    vocabulary: int

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)

    def is_ready(self) -> bool:
        connection = self.connect()
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False

    def complete(self, sequence: int, length: int, tokens: int = 1) -> Completion:
        """Generates `tokens` after the first `length` of that sequence's part of the stream."""
        prompt = stream(length, self.vocabulary, sequence * SEQUENCE_SPACING).tolist()
        body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}).encode()
        started, connection = time.perf_counter(), self.connect()
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"error: the server gave {response.status}: {response.read().decode()}")
        usage = json.load(response)["usage"]
        read = length - usage["prompt_tokens_details"]["cached_tokens"]
        return Completion(round(time.perf_counter() - started, 3), read, usage["completion_tokens"])


@contextmanager
def serve(command: list[str], vocabulary: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener.getsockname()[1], vocabulary)
    with subprocess.Popen([*command, "--serve", "--port", str(server.port)], stdout=sys.stderr) as process:
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    sys.exit(f"error: the server ended with {process.returncode}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
