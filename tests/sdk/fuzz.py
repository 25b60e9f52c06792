"""Sends one API seeded mutations of a rich request. Usage: fuzz.py ROUTE SECONDS [FIRST_SEED]

A case fails if it gets a 5xx or an unreadable reply, takes too long, or takes the server past its plan's memory.
"""

import copy
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from harness import CHAT, COMPLETIONS, EDIT, RESPONSES, SPECIALS, Server, call, script, scripted

SECONDS_PER_CASE = 60
WORDS = ["", "a", "code", "edit", "auto", "required", "none", "user", "assistant", "system", "tool", "text", "function"]
WORDS += ["object", "string", "array", "#", "#/$defs/a", "json_schema", "namespace", "tool_search", "allowed_tools"]
WORDS += ["\ud800", "\x00\x7f", "\ufdd0", "é🦙", "\n", "<|im_end|", "{", '{"code": [1]}', *SPECIALS[:-1]]
NUMBERS = [0, 1, -1, 2, 7, 20, 255, 0.5, -0.0, 1e-320, 1e308, 2**31, 2**32, 2**53 - 1, 2**63, -(2**63), 2**70]
KEYS = """stop seed top_k top_p min_p temperature logit_bias tool_choice response_format thinking system n logprobs
top_logprobs echo ignore_eos min_tokens stop_token_ids guided_json guided_regex guided_choice structured_outputs
json_schema continue_final_message add_generation_prompt chat_template_kwargs reasoning_budget repeat_last_n samplers
presence_penalty return_progress skip_special_tokens include_stop_str_in_output strict defer_loading name type content
role documents instructions include metadata parallel_tool_calls arguments id reasoning_effort""".split()  # noqa: SIM905
PATTERNS = ["^a+$", "[", "(?!a)b", r"\p{L}{3}", "a{99999}", "(a|b)*a(a|b){20}", "/", "\n", "^$", r"\b", "", "a|^b"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def junk(rng: random.Random, depth: int = 2) -> Any:
    match rng.randrange(7 if depth else 5):
        case 0:
            return rng.choice([None, True, False])
        case 1 | 2:
            return rng.choice(NUMBERS)
        case 3 | 4:
            return rng.choice(WORDS) * rng.choice([1, 1, 1, 2, 300])
        case 5:
            return [junk(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {rng.choice(KEYS + WORDS): junk(rng, depth - 1) for _ in range(rng.randrange(4))}


def schema(rng: random.Random, depth: int = 3) -> dict[str, Any]:
    def inner() -> Any:
        return schema(rng, depth - 1) if depth else rng.choice([{}, True, False, {"type": rng.choice(TYPES)}])

    keywords = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.choices(TYPES, k=2)]),
        "properties": lambda: {rng.choice(WORDS[:6] * 4 + WORDS): inner() for _ in range(rng.randrange(4))},
        "required": lambda: rng.sample(WORDS[1:4], rng.randrange(3)),
        "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
        "enum": lambda: [junk(rng, 1) for _ in range(rng.randrange(4))],
        "const": lambda: junk(rng, 1),
        "pattern": lambda: rng.choice(PATTERNS),
        "format": lambda: rng.choice(["date-time", "ipv6", "uri", "email", "duration", "uuid", "hostname", "other"]),
        "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/$defs/b"]),
    }
    keywords |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()])
    keywords |= dict.fromkeys(["items", "additionalProperties", "not", "propertyNames"], inner)
    bounds = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "imum")]
    keywords |= dict.fromkeys([*bounds, "multipleOf"], lambda: rng.choice(NUMBERS[:7] * 3 + NUMBERS))
    return {key: keywords[key]() for key in rng.choices([*keywords, *["type", "properties"] * 4], k=rng.randrange(4))}


def request(rng: random.Random, route: str) -> dict[str, Any]:
    """A valid request that uses most of what the API has."""
    said = call(code="a\n</parameter>", line=2) if rng.random() < 0.7 else "Yes."
    cut = rng.randrange(len(said))
    text = rng.choice([script(said, "Hm."), script(said[:cut] + said[cut + rng.randrange(14) :]), "Noise."])
    wild = {**schema(rng), "$defs": {"a": schema(rng), "b": schema(rng, 1)}}
    parameters = rng.choice([EDIT["parameters"], wild, {**wild, "properties": {"code": schema(rng)}}])
    tool = {"name": "edit", "description": "Edits.", "strict": rng.random() < 0.3}
    form = {"type": "json_schema", "schema": wild, "strict": rng.random() < 0.5} if rng.random() < 0.3 else None
    demand = rng.random() < 0.3
    body: dict[str, Any] = {"model": "any", "stream": rng.random() < 0.5, "max_tokens": 150, "stop": ["END"], "seed": 1}
    if route == COMPLETIONS:
        return body | {"prompt": rng.choice([text, [text], [97, 98]]), "response_format": form, "logprobs": 2}
    if route == CHAT:
        made = {"id": "1", "type": "function", "function": {"name": "edit", "arguments": '{"code": "a"}'}}
        messages = [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": text},
            {"role": "assistant", "content": None, "reasoning_content": "So.", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ]
        tools = [{"type": "function", "function": {**tool, "parameters": parameters}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required" if demand else "auto", "tools": tools}}
        return body | {"messages": messages, "tools": tools, "tool_choice": choice, "response_format": form}
    if route == RESPONSES:
        function = {"type": "function", **tool, "parameters": parameters}
        space = {"type": "namespace", "name": "files", "tools": [function, {"type": "custom", "name": "patch"}]}
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": text}]},
            {"type": "reasoning", "encrypted_content": "strata:536f2e"},
            {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "files"}},
            {"type": "tool_search_output", "call_id": "1", "tools": [space]},
            {"type": "function_call", "call_id": "2", "namespace": "files", "name": "edit", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "2", "output": "ok"},
        ]
        tools = [function, {"type": "tool_search", "execution": "client"}]
        metadata = {"x-codex-turn-metadata": json.dumps({"thread_id": str(rng.randrange(20))})}
        body |= {"tool_choice": "required" if demand else "auto", "client_metadata": metadata}
        return body | {"input": items, "tools": tools, "text": {"format": form}, "instructions": "Be brief."}
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {"query": "edit"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "edit"}]}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text}, {"type": "image", "source": {}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, use]},
        {"role": "user", "content": [result]},
    ]
    tools = [{"name": "find"}, {**tool, "input_schema": parameters, "defer_loading": True}]
    body |= {"tool_choice": {"type": "any" if demand else "auto"}, "thinking": {"type": "adaptive"}}
    return body | {"system": "Be brief.", "messages": messages, "tools": tools, "output_config": {"format": form}}


def containers(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def case(route: str, seed: int) -> bytes:
    rng = random.Random(f"{route} {seed}")
    body = json.loads(json.dumps(request(rng, route)))
    for _ in range(rng.randrange(4)):
        everything = list(containers(body))
        target = rng.choice([body, rng.choice(everything), rng.choice(everything)])
        value = junk(rng) if rng.random() < 0.8 else copy.deepcopy(rng.choice(everything))
        if isinstance(target, dict):
            target[rng.choice(rng.choice([KEYS, list(target) or KEYS]))] = value
        else:
            start = rng.randrange(len(target) + 1)
            target[start : start + 1] = rng.choice([[], [value], target[start : start + 1] * 20])
    data = json.dumps(body).encode()
    if rng.random() < 0.05:
        at = rng.randrange(len(data))
        data = data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([0, 1, len(data)]) :]
    return data


def check(server: Server, route: str, data: bytes) -> int:
    started = time.monotonic()
    with server.open(route, data) as response:
        reply, is_stream = response.read().decode(), response.headers["content-type"] == "text/event-stream"
    assert time.monotonic() - started < SECONDS_PER_CASE
    assert response.status in (200, 400, 413), reply
    parts = (
        [line[len("data: ") :] for line in reply.split("\n") if line.startswith("data: {")] if is_stream else [reply]
    )
    last = [json.loads(part) for part in parts][-1]
    error = last.get("response", last).get("error")
    assert response.status == 200 or error["message"]
    assert not error or not {"server_error", "api_error"} & {error.get("type"), error.get("code")}, error
    return response.status


def fuzz(route: str, seeds: Iterable[int]) -> Counter[int]:
    """Returns how many cases got each status."""
    statuses: Counter[int] = Counter()
    with scripted("--context", 8192, "--max-tokens", 300, "--draft-accuracy", 0.7) as server:
        server.cap_memory()
        for seed in seeds:
            try:
                statuses[check(server, route, case(route, seed))] += 1
                assert server.peak_bytes() < server.metric("request_memory_planned_bytes")
            except Exception as error:
                error.add_note(f"{route}, seed {seed}: {case(route, seed)!r:.3000}")
                raise
        print(f"{route}: {statuses.total()} cases, statuses {dict(statuses)}, peak {server.peak_bytes() >> 20} MiB")
    return statuses


def seeds_for(seconds: float, seed: int) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield seed
        seed += 1


if __name__ == "__main__":
    fuzz(sys.argv[1], seeds_for(float(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 0))
