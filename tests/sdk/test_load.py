"""Many clients at once: a third are well behaved, a third malformed, and a third leave early."""

import copy
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fuzz import fuzz
from harness import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    MESSAGES,
    MESSAGES_TOOLS,
    RESPONSES,
    RESPONSES_TOOLS,
    ROOT,
    body_for,
    raw_script,
    script,
    scripted,
    user,
    wait_until,
)

TOOLS = {CHAT: CHAT_TOOLS, COMPLETIONS: None, RESPONSES: RESPONSES_TOOLS, MESSAGES: MESSAGES_TOOLS}
JUNK = [None, -1, 1e308, 2**70, "", "\ud800", True, [], {}, [[]], [None], {"type": "?"}, {"type": "json_schema"}]
OPTIONAL = ["stop", "seed", "top_k", "logit_bias", "tool_choice", "response_format", "thinking", "system", "text", "n"]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
        yield value, key
        yield from places(value[key])


def malformed(rng, body):
    if rng.random() < 0.3:
        data = json.dumps(body).encode()
        return data[: rng.randrange(len(data))] + rng.randbytes(3)
    body = copy.deepcopy(body)
    container, key = rng.choice([*places(body), *((body, key) for key in OPTIONAL)])
    container[key] = rng.choice(JUNK)
    return body


def greedy(server, index):
    """An answer that depends on every token of its prompt, which shares a prefix with many others."""
    prompt = f"topic {index % 8} " * (index % 97) + f"question {index % 200}"
    with server.open(COMPLETIONS, {"prompt": prompt, "temperature": 0, "max_tokens": 12}) as response:
        return json.load(response)["choices"][0]["text"] if response.status != 429 else None


def one_request(server, index, answers):
    if index % 6 == 0:
        answers[index] = greedy(server, index)
        return 200 if answers[index] else 429
    rng = random.Random(index)
    route, stream = rng.choice(list(TOOLS)), rng.random() < 0.5
    text = f"topic {rng.randrange(8)} " * rng.randrange(30) + (raw_script if route == COMPLETIONS else script)("§")
    body = body_for(route, text, stream=stream, tools=TOOLS[route], max_tokens=20)
    if index % 3 == 2:
        connection = server.send(route, body_for(route, f"Noise {index}.", stream=stream))
        if stream and rng.random() < 0.5:
            connection.getresponse().read(1)
        connection.close()
        return "left"
    with server.open(route, malformed(rng, body) if index % 3 else body) as response:
        data = response.read().decode()
    if index % 3 == 0 and response.status != 429:
        assert response.status == 200 and "§" in data, data
    assert response.status == 200 or json.loads(data)["error"]["message"]
    return response.status


def resident_bytes(server):
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_two_thousand_mixed_requests():
    shape = ("--context", 4096, "--sequences", 4, "--draft-accuracy", 0.8)
    with scripted("--max-tokens", 2000, *shape) as server, ThreadPoolExecutor(32) as clients:
        probe = {"messages": [user("topic 1 " * 20)], "seed": 5, "max_tokens": 30}
        before = server.chat(**probe)[0]
        statuses, memory, answers = Counter(), [], {}
        for start in range(0, 2000, 500):
            statuses.update(clients.map(lambda index: one_request(server, index, answers), range(start, start + 500)))
            wait_until(lambda: not server.status()["running"] and not server.status()["waiting"])
            memory.append(resident_bytes(server))
        print(f"statuses {dict(statuses)}, resident bytes {memory}")
        assert set(statuses) <= {200, 400, 429, "left"} and statuses[200] >= 600 and statuses[400] >= 250
        assert 'status="5' not in server.open("/metrics").read().decode()
        assert memory[-1] - memory[0] < 4 << 20
        assert server.chat(**probe)[0] == before
    with scripted("--conversation-bytes", 0, "--speculation", "off") as solo:
        completed = {index: text for index, text in answers.items() if text}
        assert len(completed) > 300 and completed == {index: greedy(solo, index) for index in completed}


@pytest.mark.parametrize("route", TOOLS)
def test_mutated_requests_are_answered_or_refused(route):
    statuses = fuzz(route, range(150))
    assert statuses[200] > 30 and statuses[400] > 15


def test_a_hot_sampler_does_not_set_off_the_scripted_fault():
    assert fuzz(COMPLETIONS, [101788]) == {200: 1}


def test_the_preparation_benchmark_runs(server):
    script = [sys.executable, "-m", "tools.bench.prepare", "--port", str(server.port), "--repeats", "1"]
    usual, large, ratio = map(
        json.loads, subprocess.run(script, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    )
    assert 9.8 < large["tokens"] / usual["tokens"] < 10.2 and ratio["ratio"] > 0
