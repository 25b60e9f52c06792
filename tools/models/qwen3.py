"""The keys and tensors of `qwen3`, `qwen3moe`, `qwen35` and `qwen35moe` models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tools.models.gguf_file import Keys
from tools.models.tokenizer import tokenizer_keys
from tools.models.weights import Tensor, router, uniform

TAPS = 4


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int = 151936
    head_width: int = 128
    rope_width: int = 128
    experts: int = 0
    used: int = 0
    tied: bool = False
    attention_interval: int = 1
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_width: int = 128

    @property
    def hybrid(self) -> bool:
        return self.delta_value_heads > 0

    @property
    def architecture(self) -> str:
        return ("qwen35" if self.hybrid else "qwen3") + ("moe" if self.experts else "")

    @property
    def rope_base(self) -> float:
        return 1e7 if self.hybrid else 1e6

    @property
    def rope_sections(self) -> list[int]:
        """How many pairs turn by time, by height and by width."""
        return [len(range(axis, self.rope_width // 2, 3)) for axis in range(3)]

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0 or layer >= self.layers


def qwen35(size: Sizes, value_heads: int) -> Sizes:
    shared = replace(size, vocabulary=248320, head_width=256, rope_width=64, attention_interval=4)
    return replace(shared, delta_key_heads=16, delta_value_heads=value_heads)


PUBLISHED = {
    "qwen3.6-35b-a3b": qwen35(Sizes(40, 2048, 16, 2, ffn=512, experts=256, used=8), value_heads=32),
    "qwen3.6-27b": qwen35(Sizes(64, 5120, 24, 4, ffn=17408), value_heads=48),
    "qwen3.5-9b": qwen35(Sizes(32, 4096, 16, 4, ffn=12288), value_heads=32),
    "qwen3.5-4b": qwen35(Sizes(32, 2560, 16, 4, ffn=9216, tied=True), value_heads=32),
    "qwen3.5-0.8b": qwen35(Sizes(24, 1024, 8, 2, ffn=3584, tied=True), value_heads=16),
    "qwen3-30b-a3b": Sizes(48, 2048, 32, 4, ffn=768, experts=128, used=8),
    "qwen3-32b": Sizes(64, 5120, 64, 8, ffn=25600),
    "qwen3-14b": Sizes(40, 5120, 40, 8, ffn=17408),
    "qwen3-8b": Sizes(36, 4096, 32, 8, ffn=12288),
    "qwen3-4b": Sizes(36, 2560, 32, 8, ffn=9728, tied=True),
    "qwen3-0.6b": Sizes(28, 1024, 16, 8, ffn=3072, tied=True),
}

# Heads are not as wide as the model's width implies, and value heads are not twice the key heads.
SMALL = Sizes(2, 64, 4, 2, ffn=96, vocabulary=320, head_width=32, rope_width=32)
SMALL_HYBRID = replace(
    SMALL, head_width=64, rope_width=16, attention_interval=2, delta_key_heads=2, delta_value_heads=6, delta_width=32
)
TINY = {
    "qwen3": replace(SMALL, heads=6, head_width=64, rope_width=64, tied=True),
    "qwen3moe": replace(SMALL, ffn=32, experts=6, used=2),
    "qwen35": replace(SMALL_HYBRID, tied=True),
    "qwen35moe": replace(SMALL_HYBRID, ffn=32, experts=6, used=2),
}


def norm(name: str, size: int) -> Tensor:
    """Far from 1, so that a norm that is skipped or swapped shows in the logits."""
    return uniform(name + ".weight", size, 0.5, 1.5)


@dataclass(frozen=True)
class Model:
    name: str
    size: Sizes
    # From a matrix's name within its layer, and that layer, to its type.
    pick: Callable[[str, int], str]
    # Of each sublayer's result.
    gain: float = 0.5

    def keys(self, draft: bool = False) -> Keys:
        size = self.size
        keys: Keys = {
            "block_count": size.layers + draft,
            "context_length": 262144 if size.hybrid else 40960,
            "embedding_length": size.width,
            "attention.head_count": size.heads,
            "attention.head_count_kv": size.kv_heads,
            "attention.key_length": size.head_width,
            "attention.value_length": size.head_width,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": size.rope_base,
            "expert_feed_forward_length" if size.experts else "feed_forward_length": size.ffn,
        }
        if draft:
            keys["nextn_predict_layers"] = 1
        if size.experts:
            keys |= {"expert_count": size.experts, "expert_used_count": size.used}
        if size.experts and size.hybrid:
            keys["expert_shared_feed_forward_length"] = size.ffn
        if size.hybrid:
            keys |= {
                "full_attention_interval": size.attention_interval,
                "rope.dimension_count": size.rope_width,
                "rope.dimension_sections": np.array([*size.rope_sections, 0], np.int32),
                "ssm.conv_kernel": TAPS,
                "ssm.state_size": size.delta_width,
                "ssm.group_count": size.delta_key_heads,
                "ssm.time_step_rank": size.delta_value_heads,
                "ssm.inner_size": size.delta_value_heads * size.delta_width,
            }
        general = {"general.architecture": size.architecture, "general.name": self.name}
        tokenizer = tokenizer_keys(size.vocabulary, "qwen35" if size.hybrid else "qwen2", images=size.hybrid)
        return general | {f"{size.architecture}.{key}": value for key, value in keys.items()} | tokenizer

    def trunk(self) -> Iterator[Tensor]:
        size, head = self.size, self.pick("output", 0)
        shape = [size.width, size.vocabulary]
        yield Tensor("token_embd.weight", shape, head if size.tied else self.pick("token_embd", 0), size.width**0.5)
        if size.tied:
            # Weights of both signs keep a token from always predicting itself.
            yield uniform("output_norm.weight", size.width, -6 / size.width**0.5, 6 / size.width**0.5)
        else:
            yield from (norm("output_norm", size.width), Tensor("output.weight", shape, head, 4.0))
        for index in range(size.layers):
            yield from self.layer(index)

    def draft_block(self) -> Iterator[Tensor]:
        index, width = self.size.layers, self.size.width
        yield from self.layer(index)
        yield self.matrix(index, "nextn.eh_proj", [2 * width, width])
        yield from (norm(f"blk.{index}.nextn.{name}", width) for name in ("enorm", "hnorm", "shared_head_norm"))

    def layer(self, index: int) -> Iterator[Tensor]:
        size = self.size
        yield norm(f"blk.{index}.attn_norm", size.width)
        yield from self.attention(index) if size.attends(index) else self.delta_net(index)
        yield norm(f"blk.{index}.{'post_attention_norm' if size.hybrid else 'ffn_norm'}", size.width)
        if not size.experts:
            yield from self.swiglu(index, "", [])
            return
        yield router(f"blk.{index}.ffn_gate_inp.weight", size.width, size.experts, "F32")
        yield from self.swiglu(index, "_exps", [size.experts])
        if size.hybrid:
            yield Tensor(f"blk.{index}.ffn_gate_inp_shexp.weight", [size.width], "F32")
            yield from self.swiglu(index, "_shexp", [])

    def attention(self, index: int) -> Iterator[Tensor]:
        size, queries = self.size, self.size.heads * self.size.head_width
        yield self.matrix(index, "attn_q", [size.width, (1 + size.hybrid) * queries])
        yield from (self.matrix(index, f"attn_{part}", [size.width, size.kv_heads * size.head_width]) for part in "kv")
        yield from (norm(f"blk.{index}.attn_{part}_norm", size.head_width) for part in "qk")
        yield self.matrix(index, "attn_output", [queries, size.width], 4 * self.gain)

    def delta_net(self, index: int) -> Iterator[Tensor]:
        size, at, heads = self.size, f"blk.{index}.", self.size.delta_value_heads
        values, channels = heads * size.delta_width, (2 * size.delta_key_heads + heads) * size.delta_width
        for name, rows in [("attn_qkv", channels), ("attn_gate", values), ("ssm_alpha", heads), ("ssm_beta", heads)]:
            yield self.matrix(index, name, [size.width, rows])
        yield from (uniform(at + "ssm_a", heads, -2, -0.02), uniform(at + "ssm_dt.bias", heads, -3, 0))
        yield from (Tensor(at + "ssm_conv1d.weight", [TAPS, channels], "F32"), norm(at + "ssm_norm", size.delta_width))
        yield self.matrix(index, "ssm_out", [values, size.width], 2 * self.gain)

    def swiglu(self, index: int, suffix: str, count: list[int]) -> Iterator[Tensor]:
        width, ffn = self.size.width, self.size.ffn
        yield from (self.matrix(index, f"ffn_{part}{suffix}", [width, ffn, *count]) for part in ("gate", "up"))
        yield self.matrix(index, f"ffn_down{suffix}", [ffn, width, *count], 2 * self.gain)

    def matrix(self, index: int, name: str, shape: list[int], gain: float = 1.0) -> Tensor:
        return Tensor(f"blk.{index}.{name}.weight", shape, self.pick(name, index), gain)
