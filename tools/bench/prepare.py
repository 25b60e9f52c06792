"""Times the preparation of a usual agent's request, and of one ten times its size, through a server on this machine.

    strata-run plan.sp --serve &
    python3 -m tools.bench.prepare

The usual request has about 100,000 tokens, 50 tools and 200 messages. It goes to /v1/messages/count_tokens, which
parses, tidies, renders and tokenizes it, and does not run the model. Each has new text, so that the server has none of
its tokens remembered. Prints a JSON line for each size, with the best time, and then their ratio.
"""

import http.client
import json
import random
import sys
import time
from typing import Any

from tools.command import parser_for

PROSE = "the of a file test value return error if for in let self fn . , ( ) = ; parse request cache 12 \n"
WORDS = PROSE.split(" ")


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def request(rng: random.Random, scale: int) -> dict[str, Any]:
    def tool(index: int) -> dict[str, Any]:
        properties = {f"key{key}": {"type": "string", "description": text(rng, 20)} for key in range(5)}
        schema = {"type": "object", "properties": properties, "required": ["key0"]}
        return {"name": f"tool{index}", "description": text(rng, 150), "input_schema": schema}

    messages: list[dict[str, Any]] = []
    for turn in range(100 * scale):
        result = {"type": "tool_result", "tool_use_id": str(turn - 1), "content": text(rng, 600)}
        use = {"type": "tool_use", "id": str(turn), "name": "tool0", "input": {"key0": text(rng, 40)}}
        messages.append({"role": "user", "content": [result] if turn else text(rng, 600)})
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": text(rng, 60)}, use]})
    tools = [tool(index) for index in range(50 * scale)]
    return {"system": text(rng, 3000 * scale), "tools": tools, "messages": messages}


def prepare(port: int, body: bytes) -> tuple[float, int]:
    """The seconds that it took, and the tokens."""
    connection, started = http.client.HTTPConnection("127.0.0.1", port, timeout=600), time.perf_counter()
    connection.request("POST", "/v1/messages/count_tokens", body)
    response = connection.getresponse()
    reply = response.read().decode()
    if response.status != 200:
        sys.exit(f"error: the server gave {response.status}: {reply}")
    return time.perf_counter() - started, json.loads(reply)["input_tokens"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--repeats", type=int, default=7)
    options, rng, best = parser.parse_args(), random.Random(), {}
    for scale in (1, 10):
        bodies = [json.dumps(request(rng, scale)).encode() for _ in range(options.repeats)]
        best[scale], tokens = min(prepare(options.port, body) for body in bodies)
        print(json.dumps({"scale": scale, "bytes": len(bodies[0]), "tokens": tokens, "seconds": round(best[scale], 4)}))
    print(json.dumps({"ratio": round(best[10] / best[1], 2)}))


if __name__ == "__main__":
    main()
