"""Writes a GGUF file, or only its header."""

import itertools
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tools.models.weights import TYPES, Tensor

Keys = dict[str, Any]


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value: Any) -> bytes:
    """A GGUF metadata value with its type tag."""
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
    array = np.asarray(value, {bool: "bool", int: "uint32", float: "float32"}.get(type(value)))
    tag = {"uint16": 2, "uint32": 4, "int32": 5, "float32": 6, "bool": 7, "uint64": 10}[array.dtype.name]
    return (struct.pack("<IIQ", 9, tag, len(array)) if array.ndim else struct.pack("<I", tag)) + array.tobytes()


def write(path: str, keys: Keys, tensors: list[Tensor], hollow: bool = False) -> None:
    offsets = [0, *itertools.accumulate(-(-t.size // 32) * 32 for t in tensors)]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(text(k) + typed(v) for k, v in keys.items())
    header += b"".join(
        text(t.name) + struct.pack(f"<I{len(t.shape)}QIQ", len(t.shape), *t.shape, TYPES[t.kind][0], at)
        for t, at in zip(tensors, offsets, strict=False)
    )
    header += bytes(-len(header) % 32)
    with open(path, "w+b") as file:
        file.write(header)
        file.truncate(len(header) + offsets[-1])
    if hollow or not tensors:
        return
    data, copies = np.memmap(path, np.uint8, "r+", len(header)), []
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        for tensor, at in zip(tensors, offsets, strict=False):
            for piece in tensor.pieces():
                copies.append(workers.submit(np.copyto, data[at : at + len(piece)], np.frombuffer(piece, np.uint8)))
                at += len(piece)
    for copy in copies:
        copy.result()
