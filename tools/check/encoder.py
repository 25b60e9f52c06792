"""Compute an image's embeddings from a `qwen3vl_merger` file in numpy, as a reference for the engine's.

    python3 -m tools.check.encoder mmproj.gguf pixels.rgb 384 embeddings.npy

The pixels are bytes of red, green and blue, already resized, and 384 is their width.
"""

import math
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tools.command import parser_for

Array = NDArray[np.float64]


class Encoder:
    def __init__(self, path: str) -> None:
        reader = gguf.GGUFReader(path)
        self.keys = {name.removeprefix("clip.vision."): field.contents() for name, field in reader.fields.items()}
        self.weights = {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in reader.tensors}

    def linear(self, name: str, values: Array) -> Array:
        result: Array = values @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]
        return result

    def norm(self, name: str, values: Array) -> Array:
        deviation = np.sqrt(values.var(-1, keepdims=True) + self.keys["attention.layer_norm_epsilon"])
        centred = (values - values.mean(-1, keepdims=True)) / deviation
        result: Array = centred * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
        return result

    def patches(self, pixels: Array) -> Array:
        """[row, column, width], with the positions added."""
        patch, weights = self.keys["patch_size"], self.weights
        rows, columns, side = len(pixels) // patch, pixels.shape[1] // patch, self.keys["image_size"] // patch
        values = (pixels / 255 - self.keys["image_mean"]) / self.keys["image_std"]
        kernel = weights["v.patch_embd.weight"] + weights["v.patch_embd.weight.1"]
        embedded = np.einsum("yaxbc,wcab->yxw", values.reshape(rows, patch, columns, patch, 3), kernel, optimize=True)
        down, across = (
            np.maximum(0, 1 - abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)))
            for count in (rows, columns)
        )
        table = weights["v.position_embd.weight"].reshape(side, side, -1)
        places = np.einsum("ya,xb,abw->yxw", down, across, table, optimize=True)
        result: Array = embedded + weights["v.patch_embd.bias"] + places
        return result

    def attend(self, qkv: Array) -> Array:
        rows, columns, heads = *qkv.shape[:2], self.keys["attention.head_count"]
        queries, keys, values = qkv.reshape(rows * columns, 3, heads, -1).transpose(1, 2, 0, 3)
        half = values.shape[-1] // 2
        frequencies = 10000 ** -(np.arange(half // 2) / (half // 2))
        angles = np.hstack([np.outer(place, frequencies) for place in np.indices((rows, columns))])
        turned = [(head[..., :half] + 1j * head[..., half:]) * np.exp(1j * angles) for head in (queries, keys)]
        scores = (turned[0] @ turned[1].conj().swapaxes(1, 2)).real / math.sqrt(2 * half)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        result: Array = (shares / shares.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(rows, columns, -1)
        return result

    def encode(self, pixels: Array) -> Array:
        state, merge = self.patches(pixels), self.keys["spatial_merge_size"]
        for block in (f"v.blk.{layer}" for layer in range(self.keys["block_count"])):
            attended = self.attend(self.linear(f"{block}.attn_qkv", self.norm(f"{block}.ln1", state)))
            state += self.linear(f"{block}.attn_out", attended)
            up = self.linear(f"{block}.ffn_up", self.norm(f"{block}.ln2", state))
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))) / 2
            state += self.linear(f"{block}.ffn_down", up * gate)
        rows, columns, width = state.shape
        squares = self.norm("v.post_ln", state).reshape(rows // merge, merge, columns // merge, merge, width)
        hidden = self.linear("mm.0", squares.swapaxes(1, 2).reshape(-1, merge**2 * width))
        return self.linear("mm.2", hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("encoder")
    parser.add_argument("pixels", type=Path)
    parser.add_argument("width", type=int)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    pixels = np.fromfile(args.pixels, np.uint8).reshape(-1, args.width, 3).astype(np.float64)
    np.save(args.output, Encoder(args.encoder).encode(pixels).astype(np.float32))


if __name__ == "__main__":
    main()
