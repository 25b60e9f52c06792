"""Write a very small Qwen model with random weights, and the logits that transformers gives for it.

    python3 -m tools.models.reference qwen35 tests/fixtures/transformers

The folder gets NAME-tiny.gguf and NAME-tiny.expected. A qwen35 model has a draft block, whose logits are those of
one more transformers layer, and a second prompt with an image. Needs torch, transformers and gguf.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from tools.command import parser_for
from tools.models.gguf_file import write
from tools.models.qwen3 import TAPS, TINY, Model, Sizes
from tools.models.tokenizer import IMAGE_TOKENS, end_of_text

Weights = dict[str, Any]

TOKENS, CHAIN = 48, 3
# Text tokens on either side of the image, and its tokens' rows and columns, which are those of vision/small.png.
AROUND_IMAGE, GRID = 12, (7, 10)
EPSILON = 1e-6
# Between the last expert that a router chooses and the next. Rounding to f16 must not swap them.
LEAST_MARGIN = 0.01
TOLERANCES = {"float": {"mean_kl": 1e-4, "max_kl": 1e-3, "top1": 0.95}}
NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}


def read_weights(path: Path) -> Weights:
    tensors = gguf.GGUFReader(path).tensors
    return {t.name.removesuffix(".weight"): torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def delta_net(own: Weights, size: Sizes) -> Weights:
    def grouped(values: Any, axis: int = 0) -> Any:
        """GGUF deals value heads out to the key heads in turn. The checkpoint keeps those of a key head together."""
        tiled = values.unflatten(axis, (size.delta_value_heads // size.delta_key_heads, size.delta_key_heads, -1))
        return tiled.transpose(axis, axis + 1).flatten(axis, axis + 2)

    def with_grouped_values(channels: Any) -> Any:
        first = 2 * size.delta_key_heads * size.delta_width
        return torch.cat([channels[:first], grouped(channels[first:])])

    return {
        "in_proj_qkv.weight": with_grouped_values(own["attn_qkv"]),
        "in_proj_z.weight": grouped(own["attn_gate"]),
        "in_proj_a.weight": grouped(own["ssm_alpha"]),
        "in_proj_b.weight": grouped(own["ssm_beta"]),
        "conv1d.weight": with_grouped_values(own["ssm_conv1d"])[:, None],
        "A_log": grouped(-own["ssm_a"]).log(),
        "dt_bias": grouped(own["ssm_dt.bias"]),
        "norm.weight": own["ssm_norm"],
        "out_proj.weight": grouped(own["ssm_out"], 1),
    }


def layer(weights: Weights, index: int, size: Sizes) -> Weights:
    """The checkpoints of Qwen3.5 store a norm's weights less 1, but for the delta net's."""
    own = {name.split(".", 2)[2]: values for name, values in weights.items() if name.startswith(f"blk.{index}.")}
    offset = float(size.hybrid)
    state = {f"{NAMES[name]}.weight": own[name] - offset * name.endswith("norm") for name in own.keys() & NAMES}
    if size.experts:
        state["mlp.experts.gate_up_proj"] = torch.cat([own["ffn_gate_exps"], own["ffn_up_exps"]], 1)
        state["mlp.experts.down_proj"] = own["ffn_down_exps"]
    if not size.attends(index):
        state |= {f"linear_attn.{name}": values for name, values in delta_net(own, size).items()}
    return state


def decoder(weights: Weights, size: Sizes, layers: range, last_norm: str) -> Any:
    rope = {"rope_type": "default", "rope_theta": size.rope_base}
    settings: dict[str, Any] = {
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.ffn,
        "num_hidden_layers": len(layers),
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": size.head_width,
        "rms_norm_eps": EPSILON,
        "rope_parameters": rope,
        "use_cache": False,
    }
    if size.experts:
        settings |= {"num_experts": size.experts, "num_experts_per_tok": size.used}
        settings |= {"moe_intermediate_size": size.ffn, "norm_topk_prob": True}
    if size.hybrid:
        rope |= {"partial_rotary_factor": size.rope_width / size.head_width, "mrope_section": size.rope_sections}
        settings |= {
            "layer_types": ["full_attention" if size.attends(index) else "linear_attention" for index in layers],
            "linear_conv_kernel_dim": TAPS,
            "linear_num_key_heads": size.delta_key_heads,
            "linear_num_value_heads": size.delta_value_heads,
            "linear_key_head_dim": size.delta_width,
            "linear_value_head_dim": size.delta_width,
        }
    kind = {"qwen3": "qwen3", "qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text"}[size.architecture]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    state = {"embed_tokens.weight": weights["token_embd"], "norm.weight": weights[last_norm] - float(size.hybrid)}
    for number, index in enumerate(layers):
        state |= {f"layers.{number}.{name}": values for name, values in layer(weights, index, size).items()}
    model.load_state_dict(state)
    return model.eval()


def run_trunk(weights: Weights, size: Sizes) -> tuple[list[int], Any]:
    """The first random tokens on which no router's choice is close, and their hidden states."""
    model, margins = decoder(weights, size, range(size.layers), "output_norm"), []

    def measure(router: Any, inputs: Any, _outputs: Any) -> None:
        best = (inputs[0] @ router.weight.T).topk(size.used + 1).values
        margins.append(float((best[..., -2] - best[..., -1]).min()))

    for each in model.layers if size.experts else []:
        each.mlp.gate.register_forward_hook(measure)
    seeds = itertools.count()
    while True:
        margins.clear()
        tokens = np.random.default_rng(next(seeds)).integers(size.vocabulary, size=TOKENS).tolist()
        hidden = model(torch.tensor([tokens])).last_hidden_state[0]
        if all(margin >= LEAST_MARGIN for margin in margins):
            return tokens, hidden


def in_text(count: int) -> Any:
    """Positions in time, height and width."""
    return torch.arange(count).expand(3, -1)


def run_at(model: Any, embeddings: Any, positions: Any) -> Any:
    return model(inputs_embeds=embeddings[None], position_ids=positions[:, None]).last_hidden_state[0]


def run_draft(weights: Weights, size: Sizes, embeddings: Any, positions: Any, hidden: Any) -> Any:
    """The block's hidden states. Once the trunk's `hidden` runs out, it goes on from its own."""
    at = f"blk.{size.layers}.nextn."
    model = decoder(weights, size, range(size.layers, size.layers + 1), at + "shared_head_norm")

    def run(before: Any) -> Any:
        halves = [(embeddings[: len(before)], "enorm"), (before, "hnorm")]
        joined = torch.cat([torch.rms_norm(x, [size.width], weights[at + norm], EPSILON) for x, norm in halves], 1)
        return run_at(model, joined @ weights[at + "eh_proj"].T, positions[:, : len(before)])

    before = torch.cat([torch.zeros(1, size.width), hidden])
    while len(before) < len(embeddings):
        before = torch.cat([before, run(before)[-1:]])
    return run(before)


def write_image_case(weights: Weights, size: Sizes, head: Any, expected: Path) -> list[int]:
    """Logits from the image's end marker on, with random embeddings for its rows. Gives the tokens."""
    end, random = end_of_text(size.vocabulary, images=True), np.random.default_rng(0)
    start, finish, pad = (end + distance for distance in IMAGE_TOKENS)
    before, after = random.integers(end, size=(2, AROUND_IMAGE)).tolist()
    count, first = GRID[0] * GRID[1], AROUND_IMAGE + 1
    tokens = [*before, start, *[pad] * count, finish, *after]
    image, embeddings = random.normal(size=(count, size.width)).astype(np.float16), weights["token_embd"][tokens]
    embeddings[first : first + count] = torch.tensor(image)
    in_image = torch.tensor(np.indices((1, *GRID)).reshape(3, -1))
    positions = torch.cat([in_text(first), first + in_image, first + max(GRID) + in_text(1 + AROUND_IMAGE)], 1)
    hidden = run_at(decoder(weights, size, range(size.layers), "output_norm"), embeddings, positions)
    drafted = run_draft(weights, size, embeddings, positions, hidden[:-1])
    np.save(expected / "image.npy", image)
    for name, states in (("image-logits.npy", hidden), ("image-mtp-logits.npy", drafted)):
        np.save(expected / name, (states[first + count :] @ head.T).half().numpy())
    return tokens


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("architecture", choices=["qwen3", "qwen3moe", "qwen35"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    size, path = TINY[args.architecture], args.folder / f"{args.architecture}-tiny.gguf"
    model, expected = Model(path.stem, size, lambda _role, _layer: "Q8_0"), path.with_suffix(".expected")
    expected.mkdir(parents=True, exist_ok=True)
    write(str(path), model.keys(draft=size.hybrid), [*model.trunk(), *(model.draft_block() if size.hybrid else [])])

    torch.set_grad_enabled(False)
    weights = read_weights(path)
    head = weights["token_embd" if size.tied else "output"]
    tokens, hidden = run_trunk(weights, size)
    np.save(expected / "logits.npy", (hidden @ head.T).half().numpy())
    manifest = {
        "source": f"transformers {transformers.__version__}, float32",
        "tolerances": TOLERANCES,
        "tokens": tokens,
    }
    if size.hybrid:
        manifest["mtp"] = {"chain_tokens": tokens[:CHAIN]}
        embeddings = weights["token_embd"][tokens + tokens[:CHAIN]]
        drafted = run_draft(weights, size, embeddings, in_text(len(embeddings)), hidden)
        np.save(expected / "mtp-logits.npy", (drafted @ head.T).half().numpy())
        manifest["image_tokens"] = write_image_case(weights, size, head, expected)
    (expected / "manifest.json").write_text(json.dumps(manifest) + "\n")


if __name__ == "__main__":
    main()
