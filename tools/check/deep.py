"""Compare a GPU's logits with the CPU's at the end of a 262,144-token context, on a small random model.

    python3 -m tools.check.deep                        the whole cache on the GPU
    python3 -m tools.check.deep --kv-resident 4096     a paged cache

The GPU reads the tokens twice, in chunks and in windows. Errors are relative to what the distant past contributes:
how far the CPU's logits move when it reads only the last tokens. A GPU that attends to wrong blocks scores about 1.

Needs numpy, and stratac and strata-run on the path. Exits 1 when the logits fall short.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tools.command import parser_for
from tools.models import qwen4exp
from tools.models.gguf_file import write
from tools.models.random_model import QWEN4EXP
from tools.models.tokenizer import end_of_text

# Every expert is used, so routing cannot tie. With 64 blocks kept, the last one in and the first one out are mostly
# further apart than f16 rounding moves them; with 512 they would swap for every other token.
SIZES = replace(
    QWEN4EXP,
    layers=2,
    attention_interval=2,
    width=128,
    vocabulary=320,
    streams=2,
    rank=32,
    heads=4,
    head_width=64,
    indexer_width=64,
    attended=256,
    delta_value_heads=1,
    experts=4,
    used=4,
    ffn=32,
)
# Random attention averages its values nearly away, and the logits would hardly notice a wrong one.
ATTENTION_GAIN = 20
# Coprime to the block, so that rows end in tails of every length.
EVERY = 3
ROWS = 128
# Rounding gives about 0.002. One swapped block of 64 gives about 0.18, so a row may have a few, and few rows any.
LIMITS = {"median": 0.01, "third quartile": 0.02, "largest": 0.6}


def write_model(path: Path) -> None:
    keys, table = qwen4exp.ngram_table(SIZES)
    tensors = [*qwen4exp.trunk(SIZES, {"experts": "Q8_0+Q8_0", "wide": "BF16", "narrow": "BF16", "other": "Q8_0"})]
    for tensor in tensors:
        if tensor.name.endswith("attn_output.weight"):
            tensor.rms *= ATTENTION_GAIN
    write(str(path), qwen4exp.model_keys("Deep check", SIZES, keys), [*tensors, table])


def call(*words: object) -> None:
    result = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{words[0]} ended with {result.returncode}:\n{result.stderr}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--ctx", type=int, default=262144, help="at least 1024")
    parser.add_argument("--yarn", default="1", metavar="FACTOR", help="needed past 262,144 tokens")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--kv-resident", type=int)
    parser.add_argument("--stratac", default="stratac")
    parser.add_argument("--strata-run", default="strata-run")
    args = parser.parse_args()
    if args.ctx < 1024:
        parser.error(f"--ctx is {args.ctx}, and the least is 1024")
    tokens = np.random.default_rng(0).integers(end_of_text(SIZES.vocabulary), size=args.ctx, dtype=np.int32)
    # The last rows and a few more, with rows and blocks where they are in the whole.
    recent = tokens[(args.ctx - EVERY * (ROWS + 32)) // (EVERY * SIZES.block) * EVERY * SIZES.block :]

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        model = folder / "model.gguf"

        def build(plan: str, *options: object) -> None:
            common = ["--ctx", args.ctx, "--yarn", args.yarn, "--kv", "f16"]
            call(args.stratac, "build", model, *common, "-o", folder / plan, *options)

        def score(plan: str, run: str, tokens: NDArray[np.int32], *options: object) -> NDArray[np.float64]:
            source, logits = folder / f"{run}-tokens.npy", folder / f"{run}.npy"
            np.save(source, tokens)
            call(args.strata_run, folder / plan, "--score", source, "--logits", logits, "--every", EVERY, *options)
            return np.array(np.load(logits)[-ROWS:], np.float64)

        write_model(model)
        build("cpu.sp", "--gpu", "none", "--precision", "float")
        without_past = score("cpu.sp", "recent", recent)
        on_cpu = threads.submit(score, "cpu.sp", "cpu", tokens)
        build("gpu.sp", "--gpu", args.gpu, "--kv-resident", args.kv_resident or args.ctx)
        found = {"chunks": score("gpu.sp", "chunks", tokens, "--threads", 1)}
        found["windows"] = score("gpu.sp", "windows", tokens, "--threads", 1, "--step", 8)
        expected = on_cpu.result()

    past = float(np.median((expected - without_past).std(-1)))
    last = args.ctx // EVERY * EVERY - 1
    print(
        f"{ROWS} rows up to position {last}: logits spread by {expected.std():.3g}, the past moves them by {past:.3g}"
    )
    failed = False
    for run, logits in found.items():
        errors = np.sqrt(((logits - expected) ** 2).mean(-1)) / past
        figures = list(zip(LIMITS.items(), np.quantile(errors, [0.5, 0.75, 1]), strict=True))
        holds = all(figure <= limit for (_, limit), figure in figures)
        report = ", ".join(f"{label} {figure:.3g} (limit {limit})" for (label, limit), figure in figures)
        print(f"{'ok' if holds else 'FAILED'} in {run}: {report}")
        failed |= not holds
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
