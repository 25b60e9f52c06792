"""The keys and tensors of Qwen3.8-Flash-Next."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tools.models.gguf_file import Keys
from tools.models.quantisations import Pick, type_picker
from tools.models.tokenizer import SAMPLING_KEYS, end_of_text, tokenizer_keys
from tools.models.weights import BLOCK_GAIN, Tensor, norm, router, uniform

PLE_HEAD_ROWS = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171]  # added to --ple-rows


@dataclass(frozen=True)
class Sizes:
    """The real model's by default."""

    layers: int = 48
    width: int = 2560
    vocabulary: int = 248320
    streams: int = 4
    rank: int = 320
    attention_interval: int = 4
    heads: int = 24
    kv_heads: int = 2
    head_width: int = 256
    indexer_heads: int = 4
    indexer_width: int = 128
    block: int = 4
    attended: int = 2048
    delta_key_heads: int = 16
    delta_value_heads: int = 48
    delta_width: int = 128
    experts: int = 512
    used: int = 10
    ffn: int = 640
    ple_layer: int = 1
    ple_heads: int = 8
    ple_rows: int = 20_000_000

    @property
    def wide(self) -> int:
        return self.width * self.streams

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0 or layer >= self.layers


def mixer(prefix: str, size: Sizes, pick: Pick) -> Iterator[Tensor]:
    yield norm(f"{prefix}_norm", size.wide)
    yield Tensor(f"{prefix}_down.weight", [size.wide, size.rank], pick("wide"))
    yield Tensor(f"{prefix}_up.weight", [size.rank, size.wide], pick("wide"))


def layer(index: int, attention: bool, size: Sizes, pick: Pick) -> Iterator[Tensor]:
    def matrix(name: str, shape: list[int], kind: str | None = None, gain: float = 1.0) -> Tensor:
        return Tensor(f"blk.{index}.{name}.weight", shape, kind or pick(name), gain)

    at, width, wide, ffn = f"blk.{index}.", size.width, size.wide, size.ffn
    for part in ("hc_attn", "hc_ffn"):
        yield from mixer(at + part, size, pick)
        yield matrix(part + "_inject", [wide, size.streams], pick("inject"))
    if attention:
        queries = size.heads * size.head_width
        yield matrix("attn_q", [width, 2 * queries])
        yield from (matrix(f"attn_{part}", [width, size.kv_heads * size.head_width]) for part in "kv")
        yield matrix("attn_output", [queries, width], gain=4 * BLOCK_GAIN)
        yield matrix("indexer.q_proj", [width, size.indexer_heads * size.indexer_width], "BF16")
        yield matrix("indexer.k_proj", [width, size.indexer_width], "BF16")
        yield from (norm(f"{at}attn_{part}_norm", size.head_width) for part in "qk")
        yield from (norm(f"{at}indexer.{part}_norm", size.indexer_width) for part in "qk")
    else:
        heads = size.delta_value_heads
        values, channels = heads * size.delta_width, (2 * size.delta_key_heads + heads) * size.delta_width
        yield from (matrix("attn_qkv", [width, channels]), matrix("attn_gate", [width, values]))
        yield matrix("ssm_out", [values, width], gain=BLOCK_GAIN)
        yield from (matrix(f"ssm_{part}", [width, heads], pick("narrow")) for part in ("alpha", "beta"))
        yield from (uniform(at + "ssm_a", heads, -2, -0.02), uniform(at + "ssm_dt.bias", heads, -3, 0))
        yield from (matrix("ssm_conv1d", [4, channels], "F32"), norm(at + "ssm_norm", size.delta_width))
    if index == size.ple_layer:
        yield from (matrix("ple_key", [width, wide]), matrix("ple_value", [width, width], pick("wide"), 0.5))
        yield from (norm(f"{at}ple_norm_{part}", wide) for part in ("key", "query", "conv"))
        yield matrix("ple_conv1d", [4, wide], gain=BLOCK_GAIN)
    gate_up, down = pick("experts").split("+")
    yield router(at + "ffn_gate_inp.weight", width, size.experts, pick("router"))
    yield from (matrix(f"ffn_{part}_exps", [width, ffn, size.experts], gate_up) for part in ("gate", "up"))
    yield matrix("ffn_down_exps", [ffn, width, size.experts], down, 4 * BLOCK_GAIN)
    yield matrix("ffn_gate_inp_shexp", [width], pick("router"))
    yield from (matrix("ffn_gate_shexp", [width, ffn]), matrix("ffn_up_shexp", [width, ffn]))
    yield matrix("ffn_down_shexp", [ffn, width], gain=4 * BLOCK_GAIN)


def vocabulary(size: Sizes, pick: Pick) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", [size.width, size.vocabulary], pick("token_embd"), size.width**0.5)
    yield Tensor("output.weight", [size.width, size.vocabulary], pick("output"), 6.0)


def trunk(size: Sizes, tier: dict[str, str]) -> Iterator[Tensor]:
    pick = type_picker(tier)
    yield from vocabulary(size, pick)
    yield from mixer("output_hc", size, pick)
    for index in range(size.layers):
        yield from layer(index, size.attends(index), size, pick)


def draft_block(size: Sizes, shared: bool = False) -> Iterator[Tensor]:
    """The MTP side file, all Q8_0 like the published one. A `shared` one uses the model's embeddings and head."""
    pick = type_picker(
        {"experts": "Q8_0+Q8_0", "narrow": "F32", "inject": "Q8_0" if shared else "F32", "other": "Q8_0"}
    )
    at = f"blk.{size.layers}.nextn."
    if not shared:
        yield from vocabulary(size, pick)
    yield from layer(size.layers, True, size, pick)
    yield Tensor(at + "eh_proj.weight", [2 * size.width, size.width], "Q8_0")
    yield from (norm(at + "enorm", size.width), norm(at + "hnorm", size.wide), *mixer(at + "hc_head", size, pick))


def compress_ratios(size: Sizes, layers: int) -> NDArray[np.int32]:
    return np.array([size.block * size.attends(index) for index in range(layers)], np.int32)


def model_keys(name: str, size: Sizes, extra: Keys) -> Keys:
    keys = {
        "block_count": size.layers,
        "context_length": 262144,
        "embedding_length": size.width,
        "full_attention_interval": size.attention_interval,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_width,
        "attention.value_length": size.head_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": size.indexer_heads,
        "attention.indexer.key_length": size.indexer_width,
        "attention.indexer.top_k": size.attended,
        "attention.compress_ratios": compress_ratios(size, size.layers),
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "expert_count": size.experts,
        "expert_used_count": size.used,
        "expert_feed_forward_length": size.ffn,
        "expert_shared_feed_forward_length": size.ffn,
        "ssm.conv_kernel": 4,
        "ssm.state_size": size.delta_width,
        "ssm.group_count": size.delta_key_heads,
        "ssm.time_step_rank": size.delta_value_heads,
        "ssm.inner_size": size.delta_value_heads * size.delta_width,
        "hyper_connection.count": size.streams,
        "hyper_connection.low_rank": size.rank,
    } | extra
    general = {"general.architecture": "qwen4exp", "general.name": name} | SAMPLING_KEYS
    return general | {"qwen4exp." + k: v for k, v in keys.items()} | tokenizer_keys(size.vocabulary)


def ngram_table(size: Sizes) -> tuple[Keys, Tensor]:
    rows = np.array([size.ple_rows + extra for extra in PLE_HEAD_ROWS[: 2 * size.ple_heads]], np.uint64)
    width = size.width // len(rows)
    keys: Keys = {
        "ple.layers": np.array([size.ple_layer], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": size.ple_heads,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": end_of_text(size.vocabulary),
        "embedding_length_per_layer_input": width,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_vocab_sizes": rows,
        "ple.head_offsets": rows.cumsum() - rows,
    }
    return keys, Tensor("per_layer_token_embd.weight", [width, -(-int(rows.sum()) // 128) * 128], "IQ4_NL", width**0.5)


def draft_keys(size: Sizes, dense: bool = False) -> Keys:
    """The published draft is `dense`: it attends to every position, though it has an indexer's tensors."""
    ratios = compress_ratios(size, size.layers + 1)
    if dense:
        ratios[-1] = 0
    return {"block_count": size.layers + 1, "nextn_predict_layers": 1, "attention.compress_ratios": ratios}
