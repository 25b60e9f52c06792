"""Check an engine's logits against a reference.

    python3 -m tools.check.compare stream COUNT TOKENS.npy                  write the benchmark's token stream
    python3 -m tools.check.compare logits OUT.npy NAME.expected float|int8  every position, within its tolerances
    python3 -m tools.check.compare logits OUT.npy standin-TIER.jsonl        every 16th position of a stand-in

Exits 1 when the logits fall short.
"""

import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tools.command import parser_for
from tools.tokens import stream

Floats = NDArray[np.float64]
Figures = dict[str, float]

# Over each row's best few tokens.
COMPARED = 4
STANDIN_LIMITS = {"mean_error": 0.10, "top1": 0.88}


def log_softmax(logits: Floats) -> Floats:
    logits = logits.astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def against_fixture(got: Floats, folder: Path, tolerances: str) -> tuple[Figures, Figures]:
    want = log_softmax(np.load(folder / "logits.npy"))
    if got.shape != want.shape:
        sys.exit(f"logits are {got.shape}, expected {want.shape}")
    kl = (np.exp(want) * (want - got)).sum(-1)
    figures = {
        "mean_kl": kl.mean(),
        "median_kl": np.median(kl),
        "max_kl": kl.max(),
        "top1": (got.argmax(-1) == want.argmax(-1)).mean(),
    }
    return figures, json.loads((folder / "manifest.json").read_text())["tolerances"][tolerances]


def against_standin(got: Floats, path: Path) -> tuple[Figures, Figures]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if len(got) != len(rows):
        sys.exit(f"{len(got)} rows of logits, expected {len(rows)}")
    ids, want = (np.array([row[key][:COMPARED] for row in rows]) for key in ("ids", "logprobs"))
    error = np.abs(np.take_along_axis(got, ids, 1) - want)
    return {"mean_error": error.mean(), "top1": (got.argmax(-1) == ids[:, 0]).mean()}, STANDIN_LIMITS


def main() -> None:
    parser = parser_for(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    writing, comparing = commands.add_parser("stream"), commands.add_parser("logits")
    writing.add_argument("count", type=int)
    writing.add_argument("output")
    comparing.add_argument("logits")
    comparing.add_argument("reference", type=Path)
    comparing.add_argument("tolerances", nargs="?", choices=["float", "int8"], help="for a fixture")
    args = parser.parse_args()
    if args.command == "stream":
        np.save(args.output, stream(args.count))
        return
    if args.reference.is_dir() != bool(args.tolerances):
        parser.error("name a fixture's folder with float or int8, or a .jsonl file alone")
    got = log_softmax(np.load(args.logits))
    figures, limits = (
        against_fixture(got, args.reference, args.tolerances)
        if args.tolerances
        else against_standin(got, args.reference)
    )
    holds = all(figures[k] >= limit if k == "top1" else figures[k] <= limit for k, limit in limits.items())
    print("ok" if holds else "FAILED", *(f"{k} {figures[k]:.4g} (limit {limit})" for k, limit in limits.items()))
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
