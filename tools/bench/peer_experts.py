"""Set llama.cpp's CPU expert kernels beside ours, through the libraries of llama-cpp-python (0.3.38).

    python3 -m tools.bench.peer_experts Q2_0 IQ3_XXS --threads 6

Runs kernels/cpu/benches/cpu.rs on the best instruction set, then the same work as a ggml graph: the shapes that the
benchmark names, as many threads, and as much cold memory on huge pages. Weights are in ggml's repacked form wherever
llama.cpp would choose it, and its threads are kept between calls. Linux only.
"""

import argparse
import ctypes
import itertools
import mmap
import re
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tools.command import parser_for

F32, I32, CPU_DEVICE = 0, 26, 0
PROMPT_TOKENS = 32


class ContextParameters(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


class Traits(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("block_values", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    ]


def ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Calls ggml_NAME. Plain integers travel as 64 bits, which suits addresses and sizes alike."""
    function = llama_cpp.llama_cpp._lib["ggml_" + name]
    function.restype = result
    return function(*(c_int64(each) if isinstance(each, int) else each for each in arguments))


@dataclass(frozen=True)
class Work:
    """What one call does, as the benchmark's first line states it."""

    threads: int
    used: int
    width: int
    hidden: int


class Experts:
    """Gate, up and down tensors of one type, freed with `stack`."""

    def __init__(self, name: str, work: Work, mebibytes: int, stack: ExitStack) -> None:
        self.work, self.stack = work, stack
        self.kind = next(kind for kind in itertools.count() if traits(kind).name.decode().upper() == name)
        self.matrix_bytes = work.hidden * ggml("row_size", self.kind, work.width, result=c_size_t)
        self.count = max(work.used, (mebibytes << 20) // (3 * self.matrix_bytes))
        self.buffer_type = next(each for each in buffer_types() if self.runs_from(each))
        rows = plausible_rows(self.kind, self.matrix_bytes)
        self.gate, self.up = (self.weights(work.width, work.hidden, rows) for _ in range(2))
        self.down = self.weights(work.hidden, work.width, rows)

    def context(self) -> int:
        context: int = ggml("init", ContextParameters(1 << 20, None, True))
        self.stack.callback(ggml, "free", context)
        return context

    def allocate(self, context: int, buffer_type: int) -> None:
        buffer = ggml("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        assert buffer, "ggml could not allocate the tensors"
        self.stack.callback(ggml, "backend_buffer_free", buffer)

    def tensor(self, buffer_type: int, kind: int, *shape: int) -> int:
        context = self.context()
        tensor: int = ggml(f"new_tensor_{len(shape)}d", context, kind, *shape)
        self.allocate(context, buffer_type)
        return tensor

    def runs_from(self, buffer_type: int) -> bool:
        """The question by which llama.cpp places a weight."""
        context, work = self.context(), self.work
        weights = self.tensor(buffer_type, self.kind, work.width, work.hidden, work.used)
        inputs = ggml("new_tensor_3d", context, F32, work.width, 1, 1)
        product = ggml("mul_mat_id", context, weights, inputs, ggml("new_tensor_2d", context, I32, work.used, 1))
        return bool(ggml("backend_dev_supports_op", ggml("backend_dev_by_type", CPU_DEVICE), product, result=c_bool))

    def weights(self, columns: int, rows: int, blocks: NDArray[np.uint8]) -> int:
        """Has one expert repacked, and copies it to all."""
        one, every = (self.tensor(self.buffer_type, self.kind, columns, rows, count) for count in (1, self.count))
        ggml("backend_tensor_set", one, blocks.ctypes.data, 0, blocks.nbytes)
        source, start = ggml("get_data", one), ggml("get_data", every)
        page, size = c_void_p(start - start % mmap.PAGESIZE), c_size_t(self.count * self.matrix_bytes)
        ctypes.CDLL(None).madvise(page, size, mmap.MADV_HUGEPAGE)
        for expert in range(self.count):
            ctypes.memmove(start + expert * self.matrix_bytes, source, self.matrix_bytes)
        return every

    def median_seconds(self, backend: int, tokens: int, milliseconds: int) -> float:
        """Every token goes to the same experts, which are new ones in each call."""
        context, used, width = self.context(), self.work.used, self.work.width
        inputs = ggml("new_tensor_3d", context, F32, width, 1, tokens)
        shares = ggml("new_tensor_3d", context, F32, 1, used, tokens)
        chosen = ggml("new_tensor_2d", context, I32, used, tokens)
        gate, up = (ggml("mul_mat_id", context, weights, inputs, chosen) for weights in (self.gate, self.up))
        outputs = ggml("mul_mat_id", context, self.down, ggml("swiglu_split", context, gate, up), chosen)
        outputs = ggml("mul", context, outputs, shares)
        total, *others = (
            ggml("view_2d", context, outputs, width, tokens, 4 * width * used, 4 * width * slot) for slot in range(used)
        )
        for other in others:
            total = ggml("add", context, total, other)
        graph = ggml("new_graph", context)
        ggml("build_forward_expand", graph, total)
        self.allocate(context, ggml("backend_cpu_buffer_type"))
        values(inputs, ctypes.c_float)[:] = np.random.default_rng(2).uniform(-1 / 32, 1 / 32, tokens * width)
        values(shares, ctypes.c_float)[:] = 0.1

        compute = llama_cpp.llama_cpp._lib["ggml_backend_graph_compute"]
        compute.argtypes, picks = [c_void_p, c_void_p], values(chosen, c_int).reshape(tokens, used)
        samples: list[float] = []
        while len(samples) < 3 or sum(samples) < milliseconds / 1000:
            picks[:] = (len(samples) * used + np.arange(used)) % self.count
            start = time.perf_counter()
            status = compute(backend, graph)
            samples.append(time.perf_counter() - start)
            assert status == 0, "the graph failed"
        sums = values(total, ctypes.c_float)
        assert np.isfinite(sums).all() and sums.any(), "the sums are zero or not finite"
        return statistics.median(samples)


def traits(kind: int) -> Traits:
    return Traits.from_address(ggml("get_type_traits", kind))


def values(tensor: int, element: Any) -> NDArray[Any]:
    count = ggml("nelements", tensor, result=c_int64)
    return np.ctypeslib.as_array((element * count).from_address(ggml("get_data", tensor)))


def buffer_types() -> Iterator[int]:
    """In llama.cpp's order of preference."""
    address = ggml("backend_reg_get_proc_address", ggml("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(ggml("backend_dev_by_type", CPU_DEVICE))
    yield from itertools.takewhile(bool, (extra[index] for index in itertools.count()))
    yield ggml("backend_cpu_buffer_type")


def plausible_rows(kind: int, size: int) -> NDArray[np.uint8]:
    """Random blocks, without the subnormals and infinities that would slow the arithmetic."""
    of, count = traits(kind), 16384
    blocks = np.random.default_rng(1).integers(0, 256, (count, of.block_bytes), np.uint8)
    if kind == F32:
        decoded = blocks.view(np.float32)
    else:
        decoded = np.empty((count, of.block_values), np.float32)
        of.to_float(blocks.ctypes.data, decoded.ctypes.data, decoded.size)
    largest = np.abs(decoded).max(axis=1)
    return np.resize(blocks[(largest > 1e-3) & (largest < 8)], size)


def ours(args: argparse.Namespace) -> tuple[Work, dict[str, tuple[str, float, float]]]:
    """For each type: the instruction set, GB/s and GMAC/s."""
    manifest = Path(__file__).resolve().parents[2] / "kernels/cpu/Cargo.toml"
    command = [args.bench] if args.bench else ["cargo", "bench", "-q", f"--manifest-path={manifest}", "--"]
    flags = [f"--{name}={value}" for name in ("threads", "mebibytes", "milliseconds") if (value := vars(args)[name])]
    done = subprocess.run([*command, *args.types, *flags], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.returncode)
    title, _, *lines = done.stdout.splitlines()
    stated = re.match(r"(\d+) threads .* (\d+) experts of (\d+) x (\d+)", title)
    assert stated, f"the benchmark's title is not understood: {title}"
    rows = {name: (isa, float(one), float(many)) for name, isa, _, one, many in map(str.split, lines)}
    return Work(*map(int, stated.groups())), rows


def start_backend(threads: int) -> int:
    backend: int = ggml("backend_cpu_init")
    parameters = ctypes.create_string_buffer(4096)
    ggml("threadpool_params_init", parameters, threads)
    ggml("backend_cpu_set_n_threads", backend, threads)
    ggml("backend_cpu_set_threadpool", backend, ggml("threadpool_new", parameters))
    return backend


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("types", nargs="*", help="weight types (default: all)")
    parser.add_argument("--threads", type=int, help="default: one for each physical core")
    parser.add_argument("--mebibytes", type=int, default=2048, help="size of the experts that are drawn from")
    parser.add_argument("--milliseconds", type=int, default=300, help="time for each figure")
    parser.add_argument("--bench", metavar="FILE", help="the benchmark's executable (default: through Cargo)")
    args = parser.parse_args()
    work, rows = ours(args)
    backend = start_backend(work.threads)
    print(f"{work.threads} threads, {work.used} experts of {work.width} x {work.hidden} a call, medians")
    print(f"{'':30}{'1 token, GB/s':>24}{f'{PROMPT_TOKENS} tokens, GMAC/s':>24}")
    print(f"{'type':8} {'set':10} {'ggml from':10}" + f"{'ours':>9}{'ggml':>8}{'ratio':>7}" * 2)
    for name, (isa, *our_rates) in rows.items():
        with ExitStack() as stack:
            experts = Experts(name, work, args.mebibytes, stack)
            one, many = (experts.median_seconds(backend, tokens, args.milliseconds) for tokens in (1, PROMPT_TOKENS))
        rates = (
            3 * work.used * experts.matrix_bytes / one,
            3 * work.used * work.width * work.hidden * PROMPT_TOKENS / many,
        )
        cells = (
            f"{our:9.1f}{rate / 1e9:8.1f}{our * 1e9 / rate:7.2f}" for our, rate in zip(our_rates, rates, strict=True)
        )
        source = ggml("backend_buft_name", experts.buffer_type, result=c_char_p).decode()
        print(f"{name:8} {isa:10} {source:10}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
