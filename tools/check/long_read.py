"""Take a plan's server through long prompts; check its memory against its budgets, and its logits against another plan.

    python3 -m tools.check.long_read plan.sp resident.sp --tokens 237976 --times 3 --devices 0,0

Each prompt is new, and is followed by generation. Before that, the last one grows by a token at a time, which gives the
logits to compare. Needs numpy, stratac, strata-run, nvidia-smi and an otherwise idle GPU.
Exits 1 when a budget is exceeded or the logits fall short.
"""

import json
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tools.check.compare import COMPARED, STANDIN_LIMITS
from tools.command import parser_for
from tools.gpu import used_vram_mib
from tools.tokens import stream

Row = dict[str, float]
ROWS, GENERATED, LISTED = 128, 256, 20
MIB = 1 << 20


class Server:
    def __init__(self, address: str) -> None:
        self.address = address
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(self, prompt: list[int], tokens: int) -> tuple[dict[str, Any], float]:
        """The answer, and the seconds that it took."""
        body = {"prompt": prompt, "max_tokens": tokens, "logprobs": LISTED, "temperature": 0, "ignore_eos": True}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{self.address}/v1/completions", json.dumps(body).encode(), headers)
        start = time.perf_counter()
        try:
            return json.load(self.opener.open(request)), time.perf_counter() - start
        except urllib.error.HTTPError as error:
            sys.exit(f"error: the server gave {error.code}: {error.read().decode()}")

    def read(self, tokens: list[int], length: int) -> list[Row]:
        """Reads `length` tokens at once and the rest singly. Returns the best log-probabilities after each step."""
        rows: list[Row] = []
        for end in range(length, len(tokens)):
            answer, seconds = self.complete(tokens[:end], 1)
            fresh = end - answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            if fresh != (1 if rows else length):
                sys.exit(f"error: of a prompt of {end} tokens, the server read {fresh}")
            if not rows:
                print(f"  read {length:,} tokens in {seconds:.1f} s", end="", flush=True)
            rows.append(answer["choices"][0]["logprobs"]["top_logprobs"][0])
        answer, seconds = self.complete(tokens, GENERATED)
        print(f", then generated {answer['usage']['completion_tokens']} in {seconds:.1f} s", flush=True)
        return rows


class Peaks(threading.Thread):
    """The most memory that the GPUs and a process have held. Files that it maps do not count, even in a RAM disk."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        super().__init__(daemon=True)
        self.process, self.gpu, self.host = process, 0, 0
        self.start()

    def run(self) -> None:
        while self.process.poll() is None:
            try:
                status = Path(f"/proc/{self.process.pid}/status").read_text()
            except OSError:
                return
            self.host = max(self.host, 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", status))))
            self.gpu = max(self.gpu, MIB * used_vram_mib())
            time.sleep(0.25)


@contextmanager
def serve(plan: str, options: list[str]) -> Iterator[tuple[Server, Peaks]]:
    print(plan, flush=True)
    command = ["strata-run", plan, "--serve", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert process.stdout
            peaks, log = Peaks(process), ""
            while not (ready := re.search(r"is ready at (\S+)", log)):
                line = process.stdout.readline()
                log += line or sys.exit(f"error: the server did not start:\n{log}")
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield Server(ready[1]), peaks
        finally:
            process.terminate()


def within(what: str, peak: int, parts: list[dict[str, int]]) -> bool:
    planned, budget = (sum(part[key] for part in parts) for key in ("planned_bytes", "budget_bytes"))
    print(f"  {what}: at most {peak // MIB:,} MiB, of {planned // MIB:,} planned and a budget of {budget // MIB:,}")
    return 0 < peak <= budget


def agree(got: list[Row], want: list[Row]) -> bool:
    """By the measures and limits of compare.py. A token that a row does not list counts as impossible."""
    best = [sorted(row, key=row.__getitem__, reverse=True)[:COMPARED] for row in want]
    rows = list(zip(got, want, best, strict=True))
    error = np.mean([abs(own.get(token, -np.inf) - other[token]) for own, other, tokens in rows for token in tokens])
    same = np.mean([max(own, key=own.__getitem__) == tokens[0] for own, _, tokens in rows])
    limits = STANDIN_LIMITS["mean_error"], STANDIN_LIMITS["top1"]
    print(f"mean_error {error:.4f} (limit {limits[0]}) top1 {same:.3f} (limit {limits[1]})")
    return bool(error <= limits[0] and same >= limits[1])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("plan")
    parser.add_argument("reference", help="a plan for the same model and KV format, with everything in VRAM")
    parser.add_argument("--tokens", type=int, required=True, help="length of each prompt")
    parser.add_argument("--times", type=int, default=1, help="number of prompts")
    args, run_options = parser.parse_known_args()
    report = json.loads(subprocess.check_output(["stratac", "check", args.plan, "--json"]))
    prompts = stream(args.times * (args.tokens + ROWS)).reshape(args.times, -1).tolist()

    with serve(args.plan, run_options) as (server, peaks):
        for prompt in prompts[:-1]:
            server.read(prompt[: args.tokens + 1], args.tokens)
        got = server.read(prompts[-1], args.tokens)
    holds = [within("VRAM", peaks.gpu, report["devices"]), within("RAM", peaks.host, [report["host"]])]
    with serve(args.reference, []) as (server, _):
        holds.append(agree(got, server.read(prompts[-1], args.tokens)))
    print("ok" if all(holds) else "FAILED")
    sys.exit(0 if all(holds) else 1)


if __name__ == "__main__":
    main()
