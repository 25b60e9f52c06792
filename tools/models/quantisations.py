"""The ggml types that published files give each class of tensor."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

from tools.models.weights import rng

Pick = Callable[[str], str]

# Per tier and tensor class, "TYPE:n" is the number of layers that have that type. Experts: "gate and up+down".
TIERS = {
    "q2_0": {
        "experts": "Q2_0+Q2_0:48",
        "attn_qkv": "Q3_K:18 IQ4_XS:13 Q4_K:4 Q2_0:1",
        "attn_gate": "Q3_K:25 IQ4_XS:4 Q2_0:4 Q4_K:3",
        "ssm_out": "IQ4_XS:17 Q4_K:11 Q5_K:3 Q3_K:3 Q6_K:2",
        "attn_q": "Q3_K:6 IQ4_XS:4 Q2_0:2",
        "attn_k": "IQ4_XS:4 Q3_K:3 Q4_K:2 Q5_K:2 Q6_K:1",
        "attn_v": "Q5_K:3 IQ4_XS:3 Q6_K:3 Q4_K:2 Q3_K:1",
        "attn_output": "Q4_K:4 Q5_K:4 Q6_K:4",
        "ffn_gate_shexp": "Q2_0:21 Q3_K:13 IQ4_XS:6 Q4_K:6 Q5_K:1 Q6_K:1",
        "ffn_up_shexp": "Q3_K:21 Q2_0:13 Q4_K:6 IQ4_XS:5 Q5_K:2 Q6_K:1",
        "ffn_down_shexp": "Q2_0:16 Q4_0:16 Q5_0:7 IQ4_NL:7 Q8_0:2",
        "output": "Q5_K",
        "token_embd": "Q3_K",
        "ple_key": "Q2_0",
        "wide": "BF16",
        "narrow": "BF16",
    },
    "iq2_xs": {
        "experts": "IQ2_XXS+Q2_0:11 IQ1_M+Q2_0:3 IQ2_S+Q2_0:34",
        "attn_qkv": "IQ4_XS:35 IQ3_S:1",
        "attn_gate": "IQ4_XS:22 IQ3_S:11 Q6_K:3",
        "ssm_out": "IQ4_XS:29 IQ3_S:6 Q6_K:1",
        "attn_q": "IQ4_XS:11 IQ3_S:1",
        "attn_k": "IQ4_XS:8 Q6_K:3 IQ3_S:1",
        "attn_v": "IQ4_XS:7 Q6_K:5",
        "attn_output": "IQ4_XS:10 IQ3_S:1 Q6_K:1",
        "ffn_gate_shexp": "IQ4_XS:31 IQ3_S:9 Q6_K:8",
        "ffn_up_shexp": "IQ4_XS:26 IQ3_S:14 Q6_K:8",
        "ffn_down_shexp": "IQ4_NL:36 Q8_0:7 Q2_0:5",
        "output": "IQ4_XS",
        "token_embd": "IQ4_XS",
        "ple_key": "BF16",
        "wide": "BF16",
        "narrow": "BF16",
    },
    "iq3_xxs": {
        "experts": "IQ2_XXS+Q2_0:8 IQ2_XS+Q2_0:6 IQ2_S+Q2_0:6 IQ3_XXS+Q2_0:3 IQ3_S+Q2_0:7 IQ2_XXS+IQ4_NL:1 "
        "IQ2_XS+IQ4_NL:4 IQ2_S+IQ4_NL:4 IQ3_XXS+IQ4_NL:3 IQ3_S+IQ4_NL:6",
        "attn_qkv": "Q6_K:14 IQ4_XS:11 Q4_K:8 Q5_K:3",
        "attn_gate": "IQ4_XS:11 IQ3_S:10 Q4_K:7 Q6_K:5 Q5_K:3",
        "ssm_out": "Q6_K:19 IQ4_XS:6 Q4_K:4 Q5_K:4 IQ3_S:3",
        "attn_q": "IQ4_XS:4 Q6_K:4 Q4_K:3 IQ3_S:1",
        "attn_k": "Q6_K:6 IQ4_XS:2 Q4_K:2 Q5_K:1 IQ3_S:1",
        "attn_v": "Q6_K:9 IQ4_XS:2 Q4_K:1",
        "attn_output": "Q6_K:10 Q5_K:1 Q4_K:1",
        "ffn_gate_shexp": "IQ4_XS:21 IQ3_S:13 Q4_K:12 Q5_K:1 Q6_K:1",
        "ffn_up_shexp": "IQ3_S:27 IQ4_XS:10 Q4_K:7 Q6_K:3 Q5_K:1",
        "ffn_down_shexp": "IQ4_NL:40 Q2_0:8",
        "output": "Q5_K",
        "token_embd": "IQ3_S",
        "ple_key": "BF16",
        "wide": "BF16",
        "narrow": "BF16",
    },
    "iq3_s": {
        "experts": "IQ2_S+Q2_0:5 IQ3_XXS+Q2_0:3 IQ3_S+Q2_0:1 IQ2_S+IQ4_NL:15 IQ3_XXS+IQ4_NL:14 IQ3_S+IQ4_NL:9 "
        "IQ4_XS+IQ4_NL:1",
        "attn_qkv": "Q6_K:22 Q5_K:10 Q4_K:2 IQ4_XS:2",
        "attn_gate": "Q6_K:14 Q4_K:10 IQ4_XS:8 Q5_K:4",
        "ssm_out": "Q6_K:29 Q5_K:4 Q4_K:3",
        "attn_q": "Q6_K:5 IQ4_XS:3 Q5_K:3 Q4_K:1",
        "attn_k": "Q6_K:11 IQ4_XS:1",
        "attn_v": "Q6_K:10 Q5_K:2",
        "attn_output": "Q6_K:11 Q4_K:1",
        "ffn_gate_shexp": "Q4_K:16 IQ4_XS:15 Q6_K:13 Q5_K:4",
        "ffn_up_shexp": "Q4_K:14 IQ4_XS:13 Q6_K:13 Q5_K:8",
        "ffn_down_shexp": "IQ4_NL:47 Q8_0:1",
        "output": "Q6_K",
        "token_embd": "IQ4_XS",
        "ple_key": "BF16",
        "wide": "BF16",
        "narrow": "BF16",
    },
    "ud-iq4_xs": {
        "experts": "IQ3_S+IQ4_NL:43 IQ3_S+Q8_0:4 IQ4_XS+Q8_0:1",
        "output": "Q6_K",
        "narrow": "BF16_AS_F32",
        "ple_conv1d": "F32",
        "other": "Q8_0",
    },
    "ud-q4_k_xl": {
        "experts": "Q4_K+Q5_1:43 Q4_K+Q8_0:4 Q5_K+Q8_0:1",
        "narrow": "BF16_AS_F32",
        "ple_conv1d": "F32",
        "other": "Q8_0",
    },
}
TIERS["coder"] = TIERS["iq3_s"]
TIERS["swift-iq3_xxs"] = TIERS["iq3_xxs"] | {"router": "BF16_AS_F32"}
EXPERTS = {"coder": 256}

# Where shards begin, for the tiers that keep the n-gram table among their weights: a layer, out of 48, and its tensor.
# Layers 11 and 13 are as published. The other cuts are where a shard would pass 50 GB.
CUTS = {
    "ud-iq4_xs": [(14, "ffn_down_exps")],
    "ud-q4_k_xl": [(11, "ffn_up_exps"), (41, "ffn_gate_exps")],
    "swift-iq3_xxs": [(13, "hc_attn_norm")],
}


def type_picker(tier: dict[str, str]) -> Pick:
    """Returns pick(tensor class), which deals out that class's types one layer after another."""
    tier = {"router": tier["narrow"], "inject": tier["narrow"], "ple_conv1d": "F16"} | tier

    @cache
    def deck(role: str) -> Iterator[str]:
        counted = (entry.partition(":") for entry in (tier.get(role) or tier["other"]).split())
        kinds = [kind for kind, _, count in counted for _ in range(int(count or 1))]
        return itertools.cycle(rng(role).permutation(kinds).tolist())

    return lambda role: next(deck(role))


def with_commonest_types(tier: dict[str, str]) -> dict[str, str]:
    """Each class of tensor gets one type in all layers, but for the experts, whose sizes decide the layout."""

    def commonest(entries: str) -> str:
        return max(entries.split(), key=lambda entry: int(entry.partition(":")[2] or 1))

    return {role: entries if role == "experts" else commonest(entries) for role, entries in tier.items()}


def q4_k_m(role: str, layer: int, layers: int) -> str:
    """After llama.cpp's rule: six bits for the LM head, and for values and down projections in half of the layers."""
    favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    sensitive = role in ("attn_v", "attn_qkv") or role.startswith("ffn_down")
    return "Q6_K" if role == "output" or (sensitive and favoured) else "Q4_K"
