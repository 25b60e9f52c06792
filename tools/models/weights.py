"""Tensors of seeded random weights, in any ggml type."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Random = np.random.Generator

# name: (ggml id, values per block, bytes per block, offset of the f16 scale, RMS of random codes at scale 1)
TYPES: dict[str, tuple[int, int, int, int | None, float]] = {
    "F32": (0, 1, 4, None, 1),
    "F16": (1, 1, 2, None, 1),
    "BF16": (30, 1, 2, None, 1),
    "BF16_AS_F32": (0, 1, 4, None, 1),
    "Q4_0": (2, 32, 18, 0, 4.64),
    "Q4_1": (3, 32, 20, 0, 4.61),
    "Q5_0": (6, 32, 22, 0, 9.24),
    "Q5_1": (7, 32, 24, 0, 9.24),
    "Q8_0": (8, 32, 34, 0, 73.9),
    "Q2_K": (10, 256, 84, 80, 13.9),
    "Q3_K": (11, 256, 110, 108, 43.3),
    "Q4_K": (12, 256, 144, 0, 258),
    "Q5_K": (13, 256, 176, 0, 526),
    "Q6_K": (14, 256, 210, 208, 1366),
    "IQ2_XXS": (16, 256, 66, 0, 53.3),
    "IQ2_XS": (17, 256, 74, 0, 55.8),
    "IQ3_XXS": (18, 256, 98, 0, 142),
    "IQ1_S": (19, 256, 50, 0, 7.25),
    "IQ4_NL": (20, 32, 18, 0, 67.4),
    "IQ3_S": (21, 256, 110, 0, 140),
    "IQ2_S": (22, 256, 82, 0, 56.4),
    "IQ4_XS": (23, 256, 136, 0, 1246),
    "IQ1_M": (29, 256, 56, 48, 7.25),
    "MXFP4": (39, 32, 17, 0, 5.85),
    "NVFP4": (40, 64, 36, 0, 2.93),
    "Q2_0": (42, 64, 18, 0, 1.23),
}
CENTRING_MIN = {
    "Q4_1": -7.5,
    "Q2_K": 1.5,
    "Q4_K": 7.5,
    "Q5_K": 15.5,
    "Q5_1": -15.5,
}  # dmin / d that gives these types a zero mean

BLOCK_GAIN = 0.15  # keeps the token's embedding visible in every layer, so that routing follows the token
ROUTER_SKEW = 0.35
POOL_BYTES = 1 << 24


def rng(*key: str) -> Random:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def encode_floats(values: Floats, kind: str) -> bytes:
    values = values.astype(np.float32)
    if kind == "BF16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    if kind == "BF16_AS_F32":
        return (values.view(np.uint32) >> 16 << 16).tobytes()
    return values.astype(np.float16 if kind == "F16" else np.float32).tobytes()


def random_blocks(random: Random, kind: str, rms: float) -> bytes:
    """About POOL_BYTES of one type, with a zero mean and the given RMS."""
    _, _, size, scale_at, unit_rms = TYPES[kind]
    count = POOL_BYTES // size
    if scale_at is None:
        return encode_floats(random.standard_normal(count, np.float32) * rms, kind)
    blocks = np.frombuffer(bytearray(random.bytes(count * size)), np.uint8).reshape(count, size)
    scale = random.choice([-1.0, 1.0], count) * random.uniform(0.8, 1.2, count) * rms / unit_rms
    if kind == "IQ1_M":  # its scale is spread over the top nibbles of four 16-bit words
        nibbles = scale.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, scale_at + 1 :: 2] = blocks[:, scale_at + 1 :: 2] & 15 | nibbles << 4
    elif kind == "MXFP4":  # a power of two
        blocks[:, 0] = np.round(128 + np.log2(abs(scale)))
    elif kind == "NVFP4":  # four of E4M3, whose codes are nearly a logarithm
        blocks[:, :4] = np.maximum(1, 56 + 8 * np.log2(abs(scale)))[:, None]
    else:
        blocks[:, scale_at : scale_at + 2] = scale.astype(np.float16).view(np.uint8).reshape(count, 2)
    if kind in CENTRING_MIN:
        blocks[:, scale_at + 2 : scale_at + 4] = (
            (scale * CENTRING_MIN[kind]).astype(np.float16).view(np.uint8).reshape(count, 2)
        )
    return blocks.tobytes()


@cache
def pool(kind: str, rms: float) -> bytes:
    """Most tensors are cut from these at random places, which is far quicker than drawing every byte."""
    return random_blocks(rng(kind, f"{rms:.6g}"), kind, rms)


class Tensor:
    """`values` gives the numbers outright; without it the tensor is random, with RMS `gain / sqrt(inputs)`."""

    def __init__(
        self,
        name: str,
        shape: list[int],
        kind: str,
        gain: float = 1.0,
        values: Callable[[Random, int], Floats] | None = None,
    ) -> None:
        self.name, self.shape, self.kind, self.values = name, shape, kind, values
        self.rms = gain / shape[0] ** 0.5
        self.size = prod(shape) // TYPES[kind][1] * TYPES[kind][2]

    def pieces(self) -> Iterator[bytes | memoryview]:
        random = rng(self.name)
        if self.values:
            yield encode_floats(self.values(random, prod(self.shape)), self.kind)
            return
        block, left = TYPES[self.kind][2], self.size
        while left:
            piece: bytes | memoryview
            if self.name in ("token_embd.weight", "output.weight"):  # repeated rows would tie logits
                piece = random_blocks(random, self.kind, self.rms)[:left]
            else:
                start = int(random.integers(POOL_BYTES // block // 2)) * block
                piece = memoryview(pool(self.kind, self.rms))[start : start + left]
            left -= len(piece)
            yield piece


def uniform(name: str, size: int, low: float, high: float) -> Tensor:
    return Tensor(name, [size], "F32", values=lambda random, n: random.uniform(low, high, n))


def norm(name: str, size: int) -> Tensor:
    return uniform(name + ".weight", size, 0.9, 1.1)


def router(name: str, width: int, experts: int, kind: str) -> Tensor:
    def values(random: Random, _count: int) -> Floats:
        spread = np.exp([ROUTER_SKEW * NormalDist().inv_cdf((i + 0.5) / experts) for i in range(experts)])
        rows: Floats = random.standard_normal((experts, width)) * random.permutation(spread)[:, None] / width**0.5
        return rows

    return Tensor(name, [width, experts], kind, values=values)
