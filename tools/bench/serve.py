"""Times follow-ups to a long conversation, and decoding, through a server on this machine.

    strata-run plan.sp --serve --speculation off &
    python3 -m tools.bench.serve

Prints a JSON line for each case. Times are the client's, from before it connects. The plan's context must exceed
--tokens by a few thousand. Compare the last line with `strata-run plan.sp --bench --depths 8192`.
"""

import http.client
import json
import random
import statistics
import string
import sys
import time
from dataclasses import dataclass
from typing import Any

from tools.command import parser_for

Messages = list[dict[str, str]]
TURN_TOKENS = 1000


@dataclass
class Answer:
    text: str
    first_token_seconds: float
    tokens_per_second: float
    prompt_tokens: int
    cached_tokens: int


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.random = random.Random()
        sample = 2000
        counted = json.load(self.post("/v1/messages/count_tokens", {"messages": [user(self.letters(sample))]}))
        self.words_per_token = sample / counted["input_tokens"]

    def post(self, path: str, body: dict[str, Any]) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request("POST", path, json.dumps(body).encode(), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"error: {path} gave {response.status}: {response.read().decode()}")
        return response

    def letters(self, words: int) -> str:
        return " ".join("".join(self.random.choices(string.ascii_lowercase, k=3)) for _ in range(words))

    def text(self, tokens: int) -> str:
        return self.letters(max(1, round(tokens * self.words_per_token)))

    def conversation(self, tokens: int) -> Messages:
        """About that many tokens, in turns that end with the user's."""
        turns = tokens // TURN_TOKENS | 1
        return [
            {"role": ("user", "assistant")[turn % 2], "content": self.text(tokens // turns)} for turn in range(turns)
        ]

    def ask(self, messages: Messages, tokens: int) -> Answer:
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "reasoning_effort": "none"}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text, times = "", []
        usage: dict[str, Any] = {}
        started = time.perf_counter()
        for line in self.post("/v1/chat/completions", body):
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                sys.exit(f"error: {chunk['error']['message']}")
            usage = chunk.get("usage", usage)
            for choice in chunk["choices"]:
                if choice["delta"].get("content") or choice["finish_reason"]:
                    text += choice["delta"].get("content", "")
                    times.append(time.perf_counter())
        speed = (usage["completion_tokens"] - 1) / max(times[-1] - times[0], 1e-9)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(text, times[0] - started, speed, usage["prompt_tokens"], cached)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def report(case: str, answers: list[Answer]) -> None:
    seconds = [answer.first_token_seconds for answer in answers]
    figures = {
        "case": case,
        "prompt_tokens": answers[-1].prompt_tokens,
        "cached_tokens": answers[-1].cached_tokens,
        "first_token_seconds": round(statistics.median(seconds), 4),
        "worst_first_token_seconds": round(max(seconds), 4),
        "tokens_per_second": round(statistics.median(answer.tokens_per_second for answer in answers), 1),
    }
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--tokens", type=int, default=100_000, help="length of the long conversations")
    parser.add_argument("--depth", type=int, default=8192, help="length of the prompt before decoding")
    parser.add_argument("--generate", type=int, default=512, help="tokens to decode")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    client = Client(args.port)

    def turn(messages: Messages) -> Answer:
        """Gets an answer, and leaves the conversation ready for the next."""
        answer = client.ask(messages, min(args.generate, 32))
        messages += [{"role": "assistant", "content": answer.text}, user(client.text(30))]
        return answer

    def turn_after(other: Messages, messages: Messages) -> Answer:
        turn(other)
        return turn(messages)

    repeats = range(args.repeats)
    first, second = client.conversation(args.tokens), client.conversation(args.tokens)
    report("first turn", [turn(first)])
    report("follow-up", [turn(first) for _ in repeats])
    short = min(500, args.tokens // 4)
    report("follow-up after a short conversation", [turn_after(client.conversation(short), first) for _ in repeats])
    report("follow-up after another as long", [turn_after(second, first) for _ in repeats])
    prompt = client.conversation(args.depth)
    report("decode", [client.ask(prompt, args.generate) for _ in repeats])


if __name__ == "__main__":
    main()
