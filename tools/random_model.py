#!/usr/bin/env python3
"""Write a GGUF model of any size with seeded random weights, to compare one back end with another.

    random_model.py granite granite.gguf          the shapes of granite-3.1-1b-a400m-instruct, in Q8_0
    random_model.py smollm2 small.gguf --layers 2 --vocabulary 1000
    random_model.py qwen4exp other.gguf --heads 10 --experts 40 --draft other-mtp.gguf

Every size is a flag; `random_model.py FAMILY --help` lists them. Needs numpy only.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import standin
from standin import Keys, Tensor, norm


@dataclass(frozen=True)
class LlamaSizes:
    layers: int
    width: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_width: int
    ffn: int
    experts: int = 0
    used: int = 0


GRANITE = LlamaSizes(24, 1024, 49155, heads=16, kv_heads=8, head_width=64, ffn=512, experts=32, used=8)
SMOLLM2 = LlamaSizes(30, 576, 49152, heads=9, kv_heads=3, head_width=64, ffn=1536)
# Small, and with counts that neither the real model nor the fixtures have.
QWEN4EXP = standin.Sizes(
    layers=3,
    width=384,
    vocabulary=1003,
    streams=3,
    rank=96,
    attention_interval=3,
    heads=6,
    kv_heads=1,
    head_width=128,
    indexer_heads=2,
    attended=32,
    delta_key_heads=1,
    delta_value_heads=5,
    experts=24,
    used=3,
    ffn=96,
    ple_layer=0,
    ple_heads=2,
    ple_rows=500,
)
GRANITE_SCALES = {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 0.015625, "logit_scale": 6.0}


def llama_tensors(size: LlamaSizes, kind: str, logit_scale: float) -> Iterator[Tensor]:
    width, ffn, queries = size.width, size.ffn, size.heads * size.head_width
    yield Tensor("token_embd.weight", [width, size.vocabulary], kind, 2.0)
    # The table is also the output matrix. Gains of both signs keep a token from always predicting itself.
    yield standin.uniform("output_norm.weight", width, -2 * logit_scale, 2 * logit_scale)
    for index in range(size.layers):
        at = f"blk.{index}."
        yield from (norm(at + "attn_norm", width), norm(at + "ffn_norm", width))
        yield Tensor(at + "attn_q.weight", [width, queries], kind, 2.0)
        yield from (Tensor(f"{at}attn_{part}.weight", [width, size.kv_heads * size.head_width], kind) for part in "kv")
        yield Tensor(at + "attn_output.weight", [queries, width], kind)
        suffix, experts = ("_exps", [size.experts]) if size.experts else ("", [])
        if size.experts:
            yield standin.router(at + "ffn_gate_inp.weight", width, size.experts, "F32")
        yield from (Tensor(f"{at}ffn_{part}{suffix}.weight", [width, ffn, *experts], kind) for part in ("gate", "up"))
        yield Tensor(f"{at}ffn_down{suffix}.weight", [ffn, width, *experts], kind, 0.5)


def write_llama(path: str, family: str, size: LlamaSizes, kind: str) -> None:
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
    keys = {f"{architecture}.{key}": value for key, value in keys.items()} | standin.tokenizer_keys(size.vocabulary)
    general = {"general.architecture": architecture, "general.name": f"Random {family}"}
    standin.write(path, general | keys, list(llama_tensors(size, kind, scales.get("logit_scale", 1.0))))


def write_qwen4exp(path: str, draft: str | None, size: standin.Sizes, kind: str) -> None:
    name, tier = "Random qwen4exp", {"experts": f"{kind}+{kind}", "wide": "BF16", "narrow": "BF16", "other": kind}
    table_keys, table = standin.ngram_table(size)
    standin.write(path, standin.model_keys(name, size, table_keys), [*standin.trunk(size, tier), table])
    if draft:
        standin.write(draft, standin.model_keys(name, size, standin.draft_keys(size)), list(standin.draft_block(size)))


def main() -> None:
    presets: dict[str, standin.Sizes | LlamaSizes] = {"qwen4exp": QWEN4EXP, "granite": GRANITE, "smollm2": SMOLLM2}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    families = parser.add_subparsers(dest="family", required=True)
    for family, preset in presets.items():
        options = families.add_parser(family)
        options.add_argument("output")
        options.add_argument("--type", choices=standin.TYPES, default="Q8_0", help="of the matrices")
        if preset is QWEN4EXP:
            options.add_argument("--draft", metavar="FILE", help="also write a draft block")
        for name, default in asdict(preset).items():
            options.add_argument("--" + name.replace("_", "-"), type=int, default=default, help=f"{default} by default")
    args = parser.parse_args()
    size = replace(presets[args.family], **{name: getattr(args, name) for name in asdict(presets[args.family])})
    if isinstance(size, LlamaSizes):
        write_llama(args.output, args.family, size, args.type)
    else:
        write_qwen4exp(args.output, args.draft, size, args.type)


if __name__ == "__main__":
    main()
