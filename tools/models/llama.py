"""The keys and tensors of `llama` and `granitemoe` models."""

from collections.abc import Iterator
from dataclasses import dataclass

from tools.models.gguf_file import Keys, write
from tools.models.tokenizer import tokenizer_keys
from tools.models.weights import Tensor, norm, router, uniform


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_width: int
    ffn: int
    experts: int = 0
    used: int = 0


GRANITE = Sizes(24, 1024, 49155, heads=16, kv_heads=8, head_width=64, ffn=512, experts=32, used=8)
SMOLLM2 = Sizes(30, 576, 49152, heads=9, kv_heads=3, head_width=64, ffn=1536)
GRANITE_SCALES = {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 0.015625, "logit_scale": 6.0}


def tensors(size: Sizes, kind: str, expert_kinds: list[str], logit_scale: float) -> Iterator[Tensor]:
    width, ffn, queries = size.width, size.ffn, size.heads * size.head_width
    yield Tensor("token_embd.weight", [width, size.vocabulary], kind, 2.0)
    # The table is also the output matrix. Gains of both signs keep a token from always predicting itself.
    yield uniform("output_norm.weight", width, -2 * logit_scale, 2 * logit_scale)
    for index in range(size.layers):
        at = f"blk.{index}."
        yield from (norm(at + "attn_norm", width), norm(at + "ffn_norm", width))
        yield Tensor(at + "attn_q.weight", [width, queries], kind, 2.0)
        yield from (Tensor(f"{at}attn_{part}.weight", [width, size.kv_heads * size.head_width], kind) for part in "kv")
        yield Tensor(at + "attn_output.weight", [queries, width], kind)
        suffix, experts = ("_exps", [size.experts]) if size.experts else ("", [])
        if size.experts:
            yield router(at + "ffn_gate_inp.weight", width, size.experts, "F32")
        own = expert_kinds[index % len(expert_kinds)]
        for part, shape, gain in [("gate", [width, ffn], 1.0), ("up", [width, ffn], 1.0), ("down", [ffn, width], 0.5)]:
            yield Tensor(f"{at}ffn_{part}{suffix}.weight", shape + experts, own, gain)
            if own == "NVFP4":
                yield uniform(f"{at}ffn_{part}{suffix}.scale", max(size.experts, 1), 0.5, 1.5)


def write_model(path: str, family: str, size: Sizes, kind: str, expert_kinds: list[str]) -> None:
    architecture, scales = ("granitemoe", GRANITE_SCALES) if family == "granite" else ("llama", {})
    keys: Keys = {
        "block_count": size.layers,
        "context_length": 131072,
        "embedding_length": size.width,
        "feed_forward_length": size.ffn,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_width,
        "attention.value_length": size.head_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": size.head_width,
        "rope.freq_base": 1.5e6,
        "expert_count": size.experts,
        "expert_used_count": size.used,
    } | scales
    keys = {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer_keys(size.vocabulary)
    general = {"general.architecture": architecture, "general.name": f"Random {family}"}
    write(path, general | keys, list(tensors(size, kind, expert_kinds, scales.get("logit_scale", 1.0))))
