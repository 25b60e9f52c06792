"""Write an image encoder of Qwen's kind with seeded random weights, by default in the size of Qwen3.8-Flash-Next's.

    python3 -m tools.models.image_encoder models/mmproj-standin.gguf
    python3 -m tools.models.image_encoder small.gguf --layers 2 --width 120 --heads 6 --hidden 200 --outputs 256

Needs numpy only.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from tools.command import parser_for
from tools.models.gguf_file import Keys, write
from tools.models.weights import Tensor, norm, uniform

PATCH, MERGE = 16, 2


@dataclass(frozen=True)
class Sizes:
    layers: int = 27
    width: int = 1152
    heads: int = 16
    hidden: int = 4304
    # The language model's width, and the side of the table of positions.
    outputs: int = 2560
    side: int = 48


def keys(size: Sizes) -> Keys:
    vision = {
        "block_count": size.layers,
        "embedding_length": size.width,
        "feed_forward_length": size.hidden,
        "attention.head_count": size.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": size.outputs,
        "patch_size": PATCH,
        "spatial_merge_size": MERGE,
        "image_size": PATCH * size.side,
        "image_mean": np.full(3, 0.5, np.float32),
        "image_std": np.full(3, 0.5, np.float32),
    }
    general = {"general.architecture": "clip", "general.name": "Stand-in", "clip.projector_type": "qwen3vl_merger"}
    return general | {f"clip.vision.{key}": value for key, value in vision.items()}


def tensors(size: Sizes, kind: str) -> Iterator[Tensor]:
    def bias(name: str, length: int) -> Tensor:
        return uniform(f"{name}.bias", length, -0.1, 0.1)

    def linear(name: str, columns: int, rows: int) -> list[Tensor]:
        return [Tensor(f"{name}.weight", [columns, rows], "F16" if columns % 32 else kind), bias(name, rows)]

    width, joined = size.width, MERGE**2 * size.width
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        yield Tensor(name, [PATCH, PATCH, 3, width], "F32", gain=0.1)
    yield from (bias("v.patch_embd", width), Tensor("v.position_embd.weight", [width, size.side**2], "F32", gain=8))
    for block in (f"v.blk.{layer}" for layer in range(size.layers)):
        for name in (f"{block}.ln1", f"{block}.ln2"):
            yield from (norm(name, width), bias(name, width))
        yield from linear(f"{block}.attn_qkv", width, 3 * width) + linear(f"{block}.attn_out", width, width)
        yield from linear(f"{block}.ffn_up", width, size.hidden) + linear(f"{block}.ffn_down", size.hidden, width)
    yield from (norm("v.post_ln", width), bias("v.post_ln", width))
    yield from linear("mm.0", joined, joined) + linear("mm.2", joined, size.outputs)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("output")
    for field in fields(Sizes):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    parser.add_argument("--type", choices=["BF16", "F16", "Q8_0"], default="BF16", help="of the matrices")
    parser.add_argument("--hollow", action="store_true", help="leave all tensor data as holes")
    args = parser.parse_args()
    size = Sizes(**{field.name: getattr(args, field.name) for field in fields(Sizes)})
    write(args.output, keys(size), list(tensors(size, args.type)), args.hollow)


if __name__ == "__main__":
    main()
