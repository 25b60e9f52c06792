"""Lists what clients can rely on in a server: its routes, the keys of its JSON, its events and its metrics.

`python released.py PROGRAM` prints that list for a `scripted-server`. `released.txt` is that of every release so far,
without the counts of drafts, which come only when speculation has paid.
"""

import re
import sys

from harness import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    MESSAGES,
    MESSAGES_TOOLS,
    RESPONSES,
    RESPONSES_TOOLS,
    Server,
    body_for,
    call,
    raw_script,
    script,
)

ANSWER = script("Text." + call(code="x"), "Thought.")
SETTINGS = {
    CHAT: {"tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 1},
    COMPLETIONS: {"logprobs": 0},
    RESPONSES: {"tools": RESPONSES_TOOLS},
    MESSAGES: {"tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}},
}
QUERIES = {
    "/tokenize": {"content": "Hi.", "with_pieces": True},
    "/detokenize": {"tokens": [72]},
    "/apply-template": {"messages": [{"role": "user", "content": "Hi."}]},
}
# What lies under these is the request's or the model's own.
OPAQUE = {"parameters", "input", "top_logprobs"}


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_leaf = not inner or not isinstance(inner, dict | list) or key in OPAQUE
            yield from [f"{path}.{key}"] if is_leaf else keys(inner, f"{path}.{key}")


def surface(server):
    found = set()

    def note(name, value):
        found.update(f"{name} {path}" for path in keys(value))

    for route, settings in SETTINGS.items():
        text = raw_script("Text.") if route == COMPLETIONS else ANSWER
        for limit in (500, 3):
            body = body_for(route, text, max_tokens=limit, **settings)
            note(f"POST {route}", server.json(route, body))
            for event in server.stream(route, {**body, "stream_options": {"include_usage": True}}):
                # Each of the Responses API's events of state repeats the whole reply.
                event.update({"response": None} if "response" in event else {})
                note(f"POST {route} {event.get('type', 'chunk')}", event)
        note(f"POST {route} 400", server.json(route, b"{", status=400))
    note(f"POST {MESSAGES}/count_tokens", server.json(f"{MESSAGES}/count_tokens", body_for(MESSAGES, "Hi.")))
    for route, body in QUERIES.items():
        note(f"POST {route}", server.json(route, body))
    for route in ("/health", "/status", "/props", "/v1/models", "/v1/models/any"):
        note(f"GET {route}", server.json(route))
    for route in ("/", "/page.css", "/page.js"):
        with server.open(route) as response:
            found.add(f"GET {route} {response.status} {response.headers.get_content_type()}")
    with server.open("/metrics") as response:
        text = response.read().decode()
    found.update(f"GET /metrics {line}" for line in re.findall(r"^# TYPE (.+)$", text, re.MULTILINE))
    found.update(f"GET /metrics {name}}}" for name in re.findall(r"^(\w+\{\w+)=", text, re.MULTILINE))
    return found


if __name__ == "__main__":
    with Server(sys.argv[1]) as running:
        print(*sorted(surface(running)), sep="\n")
