"""Requests that are within the body limit, and made to take as much memory, stack or time as they can."""

import json
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import (
    BINARIES,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROOT,
    Server,
    assistant,
    body_for,
    script,
    scripted,
    user,
    wait_until,
)

COUNT = f"{MESSAGES}/count_tokens"
FIXTURES = ROOT / "tests" / "fixtures"
PLANNED = 'memory_planned_bytes{place="host"}'


def formatted(schema):
    return CHAT, body_for(CHAT, "Hi.", max_tokens=2, response_format={"type": "json_schema", "schema": schema})


def called(arguments):
    made = {"function": {"name": "f", "arguments": arguments}}
    return CHAT, {"messages": [user("Hi."), assistant(None, tool_calls=[made])], "max_tokens": 1}


def demanded(parameters, count=1):
    tools = [{"function": {"name": f"f{index}", "parameters": parameters, "strict": True}} for index in range(count)]
    return CHAT, body_for(CHAT, "Hi.", tools=tools, tool_choice="required", max_tokens=2)


def chain(length, link, last):
    """Definitions, each made by `link` from a reference to the next."""
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(length): last}}


def nest(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


def wide(count, value):
    return {"type": "object", "properties": {f"p{index}": value(index) for index in range(count)}}


def many_calls(count):
    calls = [{"id": str(index), "function": {"name": "f", "arguments": ""}} for index in range(count)]
    results = [{"role": "tool", "tool_call_id": str(index), "content": ""} for index in reversed(range(count))]
    return CHAT, {"messages": [user("Hi."), assistant(None, tool_calls=calls), *results]}


def namespace(name, count):
    tools = [{"type": "function", "name": f"f{index}"} for index in range(count)]
    return RESPONSES, {"input": "Hi.", "tools": [{"type": "namespace", "name": name, "tools": tools}]}


TEXT, PATTERN = {"type": "string"}, {"type": "string", "pattern": "a+b"}
# Each gives a route and a body. Sizes come in pairs: far past a limit, and near it.
WORST = {
    "a chain of references": lambda: formatted(chain(10_000, lambda ref: ref, TEXT)),
    "a chain within the limit": lambda: formatted(chain(1000, lambda ref: ref, TEXT)),
    "a chain of arrays": lambda: formatted(chain(500, lambda ref: {"type": "array", "items": ref}, TEXT)),
    "doubling references": lambda: formatted(chain(40, lambda ref: {"allOf": [ref, ref]}, PATTERN)),
    "fewer doublings": lambda: formatted(chain(10, lambda ref: {"allOf": [ref, ref]}, PATTERN)),
    "a product": lambda: formatted({"allOf": [{"anyOf": [PATTERN] * 200}, {"enum": ["x" * 999] * 200}]}),
    "wildcards": lambda: formatted(nest(40, lambda s: {"required": ["a", "b"], "additionalProperties": s}, TEXT)),
    "repeated types": lambda: formatted(nest(12, lambda s: {"type": ["array"] * 9, "items": s}, TEXT)),
    "a wide object": lambda: formatted(wide(1024, lambda _: TEXT)),
    "one of many properties": lambda: formatted({**wide(150, lambda _: TEXT), "minProperties": 1}),
    "a long list of values": lambda: formatted({"enum": [f"{index:x}" for index in range(15_000)]}),
    "wide ranges": lambda: formatted(wide(2, lambda index: {"type": "number", "minimum": (index + 1) * 1e-300})),
    "large classes": lambda: formatted(wide(60, lambda index: {"pattern": rf"\p{{L}}{{{index}}}\p{{N}}"})),
    "large counts": lambda: formatted({"items": {"minLength": 2**30}, "minItems": 2**40, "maxItems": 2**50}),
    "shared definitions": lambda: demanded(
        {**wide(60, lambda _: {"$ref": "#/$defs/a"}), "$defs": {"a": wide(60, lambda _: TEXT)}}
    ),
    "one word": lambda: (CHAT, body_for(CHAT, "a" * 50_000_000)),
    "one word to count": lambda: (COUNT, body_for(MESSAGES, "t" * 1_000_000)),
    "words": lambda: (MESSAGES, body_for(MESSAGES, "word " * 2_500_000)),
    "escapes": lambda: (COMPLETIONS, body_for(COMPLETIONS, "\n" * 19_000_000)),
    "markers": lambda: (CHAT, body_for(CHAT, "<think>" * 300_000)),
    "marks": lambda: ("/tokenize", {"content": "a" + "\u0301\u0323" * 100_000, "with_pieces": True}),
    "text for a number": lambda: (CHAT, body_for(CHAT, "Hi.", temperature="\x7f" * 1_000_000)),
    "an image": lambda: (CHAT, body_for(CHAT, [{"type": "image_url", "url": "A" * 66_000_000}], max_tokens=1)),
    "zeros in a string": lambda: called('{"a":[' + "0," * 20_000_000 + "0]}"),
    "a list in a string": lambda: called("[" + "0," * 20_000_000 + "0]"),
    "fewer zeros": lambda: called('{"a":[' + "0," * 100_000 + "0]}"),
    "deep values": lambda: called({"a": nest(90, lambda value: [value], [0] * 25_000)}),
    "small objects": lambda: (CHAT, body_for(CHAT, "Hi.", max_tokens=1, padding=[{"a": "b"}] * 200_000)),
    "small lists": lambda: (CHAT, body_for(CHAT, "Hi.", max_tokens=1, padding=[[0]] * 280_000)),
    "token ids": lambda: (COMPLETIONS, {"prompt": [1] * 740_000}),
    "messages": lambda: (CHAT, {"messages": [user("")] * 35_000}),
    "calls and results": lambda: many_calls(10_000),
    "a long namespace": lambda: namespace("n" * 1_000_000, 50_000),
    "a large namespace": lambda: namespace("n" * 200, 9000),
    "emphasis": lambda: ("/markdown", {"text": "*a* " * 140_000}),
    "a table": lambda: ("/markdown", {"text": "a|" * 500 + "\n" + "-|" * 500 + "\n" + "a\n" * 550}),
    "an echo": lambda: (RESPONSES, {"input": "Hi.", "max_output_tokens": 1, "metadata": {"a": "\n" * 3_000_000}}),
}


def encoded(name):
    route, body = WORST[name]()
    return route, json.dumps(body, separators=(",", ":")).encode()


def status(server, route, data):
    """A refusal may come while the body is still being sent."""
    try:
        with server.open(route, data) as response:
            response.read()
            return response.status
    except ConnectionError:
        return "closed"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "plan.sp"
    target = ["--gpu", "none", "--ctx", "4096", "--chunk", "64", "-o", plan]
    subprocess.run(
        [BINARIES / "stratac", "build", FIXTURES / "qwen4exp-tiny-mixed-00001-of-00002.gguf", *target], check=True
    )
    return plan


@pytest.fixture(scope="module")
def bodies():
    return {name: encoded(name) for name in WORST}


def test_each_is_answered_or_refused_within_the_memory_for_requests(bodies):
    with scripted("--context", 65536) as server:
        server.cap_memory()
        idle = server.peak_bytes()
        for name, (route, data) in bodies.items():
            started, result = server.cpu_seconds(), status(server, route, data)
            print(f"{name}: {result} in {server.cpu_seconds() - started:.2f} s, peak {server.peak_bytes() >> 20} MiB")
            assert result in (200, 400, 413), name
            assert server.peak_bytes() - idle < server.metric("request_memory_planned_bytes"), name
        wait_until(lambda: server.metric("request_memory_used_bytes") == 0)


def crowd(server, bodies):
    """32 clients send the bodies while another asks usual questions."""
    usual = body_for(MESSAGES, "Hello.", max_tokens=2, padding="x" * 400_000)
    done, answered = threading.Event(), 0

    def ask():
        nonlocal answered
        while not done.wait(0.1):
            assert server.json("/health") and server.json(MESSAGES, usual)["usage"]
            answered += 1

    with ThreadPoolExecutor(1) as asker, ThreadPoolExecutor(32) as clients:
        asking = asker.submit(ask)
        statuses = Counter(clients.map(lambda body: status(server, *body), bodies.values()))
        done.set()
        asking.result()
    peak, planned = server.peak_bytes(), server.metric(PLANNED)
    print(f"{dict(statuses)}; {answered} usual ones answered; peak {peak >> 20} of {int(planned) >> 20} MiB")
    assert set(statuses) <= {200, 400, 413, 503, "closed"} and answered > 0 and peak < planned


def test_a_crowd_of_them_stays_within_the_plan_and_a_usual_request_is_answered(plan, bodies):
    with Server("strata-run", plan, "--serve", "--threads", 1) as server:
        server.cap_memory()
        crowd(server, bodies)


def test_a_released_plan_still_takes_a_large_body():
    with Server("strata-run", FIXTURES / "stored/format-1/plan.sp", "--serve", "--threads", 1) as server:
        assert server.json(MESSAGES, body_for(MESSAGES, "Hi", max_tokens=2, padding="x" * 50_000_000))["usage"]


def test_a_prompt_that_is_far_too_long_is_an_overflow_to_every_client(server):
    for text in ("a" * 50_000_000, "word " * 100_000):
        assert server.json(CHAT, body_for(CHAT, text), status=400)["error"]["code"] == "context_length_exceeded"
        assert "prompt is too long" in server.json(MESSAGES, body_for(MESSAGES, text), status=400)["error"]["message"]
        last = server.stream(RESPONSES, body_for(RESPONSES, text))[-1]
        assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_preparation_stops_when_its_client_leaves():
    # This template would write for minutes.
    template = "{% for m in messages %}{{ m.content }}{% for _ in range(laps|default(0)) %}{% for m in messages %}"
    template += "{{ m.content|upper|length }}{% endfor %}{% endfor %}{% endfor %}"
    with scripted("--template", template) as server:
        slow = server.send(CHAT, body_for(CHAT, "é" * 1_000_000, chat_template_kwargs={"laps": 100_000}))
        wait_until(lambda: server.metric("request_memory_used_bytes") > 15_000_000)
        assert server.json("/health") and server.chat([user(script("Yes."))], max_tokens=2)
        slow.close()
        wait_until(lambda: server.metric("request_memory_used_bytes") == 0)


def test_log_probabilities_are_charged_while_they_are_held():
    with scripted("--request-bytes", 12 << 20) as server:
        request = body_for(CHAT, "Noise.", reasoning_effort="none", logprobs=True, top_logprobs=20, max_tokens=1200)
        # It is 503 if those that are still on their way to the reply fill the rest.
        assert status(server, CHAT, request) in (413, 503)
        assert server.stream(CHAT, {**request, "top_logprobs": 5})[-1]["choices"][0]["finish_reason"] == "length"
