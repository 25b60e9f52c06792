"""Starts a server, and measures how many tokens a second it generates for several clients at once.

    python3 -m tools.bench.clients --clients 16 -- strata-run plan.sp --speculation off

Each client's prompt is read beforehand, so that the time is all decoding and the figure compares with that of
`strata-run plan.sp --bench --sequences 16 --depths 2048`. Prints a JSON line.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from tools.bench.completions import serve
from tools.command import parser_for
from tools.tokens import END_OF_TEXT


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("command", nargs="+", help="strata-run, a plan and its options, without --serve and --port")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--depth", type=int, default=2048, help="tokens of each prompt")
    parser.add_argument("--generate", type=int, default=512, help="tokens of each answer")
    parser.add_argument("--vocabulary", type=int, default=END_OF_TEXT)
    args = parser.parse_args()
    clients = range(args.clients)
    with serve(args.command, args.vocabulary) as server, ThreadPoolExecutor(args.clients) as pool:
        list(pool.map(lambda client: server.complete(client, args.depth - 1), clients))
        started = time.perf_counter()
        answers = list(pool.map(lambda client: server.complete(client, args.depth, args.generate), clients))
        seconds = time.perf_counter() - started
    generated = sum(answer.tokens_generated for answer in answers)
    figures = {
        "clients": args.clients,
        "tokens_read": sum(answer.tokens_read for answer in answers),
        "tokens_generated": generated,
        "decode": round(generated / seconds, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
