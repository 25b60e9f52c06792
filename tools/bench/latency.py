"""Starts a server, and times the first token of follow-ups, and of short requests that interrupt a long prompt.

    python3 -m tools.bench.latency -- strata-run plan.sp --threads 6

Prompts are tokens of the benchmark's stream. Prints a JSON line for each case; a follow-up's time is the best of three.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from tools.bench.completions import Server, serve
from tools.command import parser_for
from tools.tokens import END_OF_TEXT

REPEATS, SHORT_TOKENS, INTERRUPTIONS = 3, 200, 5


def follow_ups(server: Server, length: int, additions: list[int]) -> None:
    server.complete(0, length)
    for added in additions:
        tries = [server.complete(0, length + added * (number + 1)) for number in range(REPEATS)]
        length += added * REPEATS
        best = min(tries, key=lambda completion: completion.seconds)
        figures = {"follow_up": added, "tokens_read": best.tokens_read, "first_token_s": best.seconds}
        print(json.dumps(figures), flush=True)


def interruptions(server: Server, length: int) -> None:
    """Reads one long prompt alone, and another with short requests spread evenly over the time that took."""
    alone = server.complete(1, length).seconds
    with ThreadPoolExecutor(1 + INTERRUPTIONS) as pool:
        long, short = pool.submit(server.complete, 2, length), []
        for number in range(INTERRUPTIONS):
            time.sleep(alone / (INTERRUPTIONS + 1))
            short.append(pool.submit(server.complete, 3 + number, SHORT_TOKENS))
    figures = {
        "behind": length,
        "first_token_s": [each.result().seconds for each in short],
        "alone_s": alone,
        "interrupted_s": long.result().seconds,
    }
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("command", nargs="+", help="strata-run, a plan and its options, without --serve and --port")
    parser.add_argument("--depth", type=int, default=16_000, help="tokens before the first follow-up")
    parser.add_argument(
        "--follow-ups", type=lambda text: [int(n) for n in text.split(",")], default=[30, 90, 150, 400, 1000, 3000]
    )
    parser.add_argument("--long", type=int, default=100_000, help="tokens of the long prompt, or 0 for none")
    parser.add_argument("--vocabulary", type=int, default=END_OF_TEXT)
    args = parser.parse_args()
    with serve(args.command, args.vocabulary) as server:
        follow_ups(server, args.depth, args.follow_ups)
        if args.long:
            interruptions(server, args.long)


if __name__ == "__main__":
    main()
