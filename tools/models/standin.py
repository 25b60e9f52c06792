"""Write a stand-in for a published model: the real GGUF layout, filled with seeded random weights.

Keys, tensor names, shapes and the mix of ggml types follow the published files, so sizes and speeds
carry over; the text it generates is noise. Router rows are scaled so that, on random tokens, the most
used 17% of the experts take about 63% of the picks, as published for Qwen3.8-Flash-Next.

    python3 -m tools.models.standin /dev/shm/m --tier q2_0            Qwen3.8-Flash-Next at full size, 66 GB
    python3 -m tools.models.standin models --tier iq3_xxs --hollow    headers only (sparse files), for planning
    python3 -m tools.models.standin models --layers 4 --experts 64 --ple-rows 100000    small enough for a CPU
    python3 -m tools.models.standin models --model qwen3.6-35b-a3b    another model, in Q4_K_M

The tiers of Qwen3.8-Flash-Next are ISTA's q2_0, iq2_xs, iq3_xxs, iq3_s and coder, Unsloth's ud-iq4_xs and
ud-q4_k_xl, and the fine-tune swift-iq3_xxs. Each is cut into shards as its publisher cuts it.

Prints the path of the first shard. Needs numpy only.
"""

import argparse
import itertools
import os
from dataclasses import replace

import numpy as np

from tools.command import parser_for
from tools.models import qwen3
from tools.models.gguf_file import write
from tools.models.quantisations import CUTS, EXPERTS, TIERS, q4_k_m, with_commonest_types
from tools.models.qwen4exp import Sizes, draft_block, draft_keys, model_keys, ngram_table, trunk
from tools.models.tokenizer import SAMPLING_KEYS
from tools.models.weights import BLOCK_GAIN, Tensor

FLASH_NEXT = "qwen3.8-flash-next"


def shards(tier: str, types: dict[str, str], size: Sizes, table: Tensor) -> list[list[Tensor]]:
    tensors = list(trunk(size, types))
    if tier not in CUTS:
        return [tensors, [table]]
    tensors.insert(0, table)
    names = [tensor.name for tensor in tensors]
    cuts = [names.index(f"blk.{layer * size.layers // 48}.{name}.weight") for layer, name in CUTS[tier]]
    parts = [tensors[start:end] for start, end in itertools.pairwise([0, *cuts, len(tensors)])]
    # Unsloth's first shard holds only the keys.
    return [[], *parts] if tier.startswith("ud-") else parts


def write_flash_next(args: argparse.Namespace) -> str:
    tier = args.tier or "q2_0"
    name = f"Stand-in {tier}"
    draft = Sizes(
        layers=args.layers or Sizes.layers,
        experts=args.experts or Sizes.experts,
        ple_rows=args.ple_rows or Sizes.ple_rows,
    )
    size = replace(draft, experts=args.experts or EXPERTS.get(tier, Sizes.experts))
    table_keys, table = ngram_table(size)
    parts = shards(tier, with_commonest_types(TIERS[tier]) if args.commonest_types else TIERS[tier], size, table)
    files = [f"standin-{tier}-{number + 1:05}-of-{len(parts):05}.gguf" for number in range(len(parts))]
    for number, (file, tensors) in enumerate(zip(files, parts, strict=True)):
        split = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(len(parts)),
            "split.tensors.count": np.int32(sum(map(len, parts))),
        }
        keys = {} if number else model_keys(name, size, table_keys)
        write(os.path.join(args.folder, file), keys | split, tensors, args.hollow)
    for wanted, file, shared in (
        (args.mtp, "mtp-standin.gguf", False),
        (args.mtp_shared, "mtp-standin-shared.gguf", True),
    ):
        if wanted:
            keys = draft_keys(draft, dense=True) | ({"nextn_shared_target_tensors": True} if shared else {})
            keys = model_keys(name, draft, keys)
            write(os.path.join(args.folder, file), keys, list(draft_block(draft, shared)), args.hollow)
    return os.path.join(args.folder, files[0])


def write_q4_k_m(args: argparse.Namespace) -> str:
    size = qwen3.PUBLISHED[args.model]
    size = replace(size, layers=args.layers or size.layers, experts=size.experts and (args.experts or size.experts))

    def pick(role: str, layer: int) -> str:
        # Random Q4_K values share an offset in runs of 32. In an embedding those would line up with the matrices' own,
        # and triple every product. Q4_0 has the same size.
        return "Q4_0" if role == "token_embd" else q4_k_m(role, layer, size.layers)

    # With more gain, llama.cpp's rounding of activations alone passes the limit of tools/check/compare.py.
    model = qwen3.Model(f"Stand-in {args.model}", size, pick, BLOCK_GAIN / 3)
    path = os.path.join(args.folder, f"standin-{args.model}-q4_k_m.gguf")
    keys = model.keys(draft=args.mtp) | SAMPLING_KEYS
    write(path, keys, [*model.trunk(), *(model.draft_block() if args.mtp else [])], args.hollow)
    return path


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", choices=[FLASH_NEXT, *qwen3.PUBLISHED], default=FLASH_NEXT)
    parser.add_argument("--layers", type=int, choices=range(4, 65, 4), help="the real number by default")
    parser.add_argument("--experts", type=int, help="the real number by default")
    parser.add_argument("--hollow", action="store_true", help="leave all tensor data as holes")
    parser.add_argument(
        "--mtp", action="store_true", help=f"also the draft block: mtp-standin.gguf for {FLASH_NEXT}, else in the model"
    )
    own = parser.add_argument_group(FLASH_NEXT)
    own.add_argument("--tier", choices=TIERS, help="q2_0 by default")
    own.add_argument("--commonest-types", action="store_true", help="give all layers the same dense weight types")
    own.add_argument("--ple-rows", type=int, help=f"rows per n-gram head, {Sizes.ple_rows} by default")
    own.add_argument("--mtp-shared", action="store_true", help="a draft without a head, as mtp-standin-shared.gguf")
    args = parser.parse_args()
    if args.model != FLASH_NEXT and (args.tier or args.commonest_types or args.ple_rows or args.mtp_shared):
        parser.error(f"--tier, --commonest-types, --ple-rows and --mtp-shared are for {FLASH_NEXT}")
    if args.model != FLASH_NEXT and args.mtp and not qwen3.PUBLISHED[args.model].hybrid:
        parser.error(f"{args.model} has no draft block")
    os.makedirs(args.folder, exist_ok=True)
    print(write_flash_next(args) if args.model == FLASH_NEXT else write_q4_k_m(args))


if __name__ == "__main__":
    main()
