"""Measure llama.cpp on a GGUF, through the Python package llama-cpp-python (0.3.38).

    python3 -m tools.bench.peer model.gguf --depths 8192,131072

Every token, in the prompt and in decoding, comes from one fixed stream. Each decode step waits for its logits.
Prints one JSON line per depth. With --top, writes the best log-probabilities along the stream instead.
With --sequences, prints a line for each count of sequences that are decoded together, at the first depth.
"""

import argparse
import ctypes
import json
import shutil
import time
from collections.abc import Callable

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from tools.command import parser_for
from tools.gpu import used_vram_mib
from tools.tokens import SEQUENCE_SPACING, stream

WARM_UP_STEPS, TIMED_STEPS, TOP_COUNT, TOP_STRIDE = 128, 256, 16, 16
KV_TYPES = {"f16": 1, "q8_0": 8}


class Override(ctypes.Structure):
    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


class Session:
    def __init__(self, args: argparse.Namespace, length: int, sequences: int = 1) -> None:
        ll.llama_backend_init()
        params = ll.llama_model_default_params()
        params.n_gpu_layers = 999
        if args.host_experts:
            host = ll.llama_cpp._lib.ggml_backend_cpu_buffer_type
            host.restype = ctypes.c_void_p
            overrides = (Override * 2)(Override(rb"\.ffn_(up|down|gate)_exps", host()))
            params.tensor_buft_overrides = ctypes.addressof(overrides)
            params.load_mode = ll.LLAMA_LOAD_MODE_NONE  # pinned instead of file-mapped
        model = ll.llama_model_load_from_file(args.model.encode(), params)
        assert model, "the model did not load"
        params = ll.llama_context_default_params()
        fields = {
            "n_ctx": length * sequences,
            "n_seq_max": sequences,
            "n_batch": args.chunk,
            "n_ubatch": args.chunk,
            "n_threads": args.threads,
            "n_threads_batch": args.threads,
            "type_k": KV_TYPES[args.kv],
            "type_v": KV_TYPES[args.kv],
            "flash_attn_type": 1,
            "n_outputs_max": max(1, args.chunk // TOP_STRIDE) if args.top else sequences,
            "moe_cache_size": args.cache_mib << 20,
            "moe_cache_cpu_share": args.cpu_share,
        }
        for name, value in fields.items():
            setattr(params, name, value)
        self.context = ll.llama_init_from_model(model, params)
        assert self.context, "the context did not fit"
        self.vocab = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))
        self.tokens = [stream(length, self.vocab, s * SEQUENCE_SPACING).tolist() for s in range(sequences)]
        self.batch, self.position = ll.llama_batch_init(args.chunk, 0, 1), 0

    def feed(self, count: int, wanted: Callable[[int], bool] | None = None) -> float:
        """Runs the next `count` tokens of the stream; returns the seconds that took."""
        positions = range(self.position, self.position + count)
        self.position += count
        return self.run([(0, at, wanted(at) if wanted else at == positions[-1]) for at in positions])

    def run(self, rows: list[tuple[int, int, bool]]) -> float:
        """Each row is a sequence, a position, and whether its logits are wanted. Returns the seconds they took."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (sequence, at, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i] = self.tokens[sequence][at], at
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.logits[i] = wanted
        start = time.perf_counter()
        assert ll.llama_decode(self.context, batch) == 0, "decoding failed"
        ll.llama_synchronize(self.context)
        return time.perf_counter() - start

    def logits(self, index: int) -> NDArray[np.float64]:
        return np.ctypeslib.as_array(ll.llama_get_logits_ith(self.context, index), [self.vocab]).astype(np.float64)


def bench(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    session = Session(args, args.ctx or max(args.depths) + WARM_UP_STEPS + TIMED_STEPS)
    session.feed(1)
    first_token_s = time.perf_counter() - start
    session.feed(min(args.chunk, args.depths[0] // 2))
    ll.llama_memory_clear(ll.llama_get_memory(session.context), True)
    session.position, prompt_tokens, prompt_s = 0, 0, 0.0
    for depth in args.depths:
        while count := min(args.chunk, depth - session.position):
            prompt_s += session.feed(count)
            prompt_tokens += count
        steps = [session.feed(1) for _ in range(WARM_UP_STEPS + TIMED_STEPS)][WARM_UP_STEPS:]
        assert np.isfinite(session.logits(0)).all(), "logits are not finite"
        print(
            json.dumps(
                {
                    "depth": depth,
                    "prefill": round(prompt_tokens / prompt_s),
                    "vram_mib": used_vram_mib() if shutil.which("nvidia-smi") else None,
                    "decode": round(len(steps) / sum(steps), 1),
                    "start_s": round(first_token_s, 1),
                }
            ),
            flush=True,
        )


def batches(args: argparse.Namespace) -> None:
    depth, steps = args.depths[0], WARM_UP_STEPS + TIMED_STEPS
    session = Session(args, depth + steps, max(args.sequences))
    for count in args.sequences:
        ll.llama_memory_clear(ll.llama_get_memory(session.context), True)
        for sequence in range(count):
            for first in range(0, depth, args.chunk):
                chunk = range(first, min(first + args.chunk, depth))
                session.run([(sequence, at, at == chunk[-1]) for at in chunk])
        times = [session.run([(sequence, depth + step, True) for sequence in range(count)]) for step in range(steps)]
        decode = round(count * TIMED_STEPS / sum(times[WARM_UP_STEPS:]), 1)
        print(json.dumps({"depth": depth, "sequences": count, "decode": decode}), flush=True)


def top(args: argparse.Namespace) -> None:
    session, rows = Session(args, args.depths[0]), []
    while count := min(args.chunk, args.depths[0] - session.position):
        first = session.position
        session.feed(count, lambda at: at % TOP_STRIDE == TOP_STRIDE - 1)
        for i in (i for i in range(count) if (first + i) % TOP_STRIDE == TOP_STRIDE - 1):
            logits = session.logits(i)
            best = np.argsort(-logits)[:TOP_COUNT]
            logprobs = logits[best] - np.logaddexp.reduce(logits)
            rows.append({"position": first + i, "ids": best.tolist(), "logprobs": logprobs.round(4).tolist()})
    with open(args.top, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("--depths", type=numbers, default=[8192])
    parser.add_argument("--ctx", type=int, help="context to reserve (default: just enough)")
    parser.add_argument("--chunk", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--kv", choices=KV_TYPES, default="f16")
    parser.add_argument("--host-experts", action="store_true", help="keep the routed experts in host memory")
    parser.add_argument("--cache-mib", type=int, default=0, help="GPU cache for those experts")
    parser.add_argument("--cpu-share", type=float, default=0.0, help="share of cache misses that the CPU computes")
    parser.add_argument("--sequences", type=numbers, metavar="N,..")
    parser.add_argument("--top", metavar="FILE")
    return parser.parse_args()


if __name__ == "__main__":
    options = arguments()
    (top if options.top else batches if options.sequences else bench)(options)
