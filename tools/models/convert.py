"""Converts a Hugging Face `llama`, `granitemoe` or `idefics3` model to a Q8_0 GGUF file.

python3 -m tools.models.convert ibm-granite/granite-3.1-1b-a400m-instruct models/granite.gguf

An image encoder goes beside it, as mmproj-NAME-F16.gguf.
"""

import json
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download, list_repo_files
from numpy.typing import NDArray

from tools.command import parser_for
from tools.models import idefics3

Json = dict[str, Any]
Tensor = NDArray[np.float32]

# GGUF's names for how SmolLM and Granite 3.1 split text. Granite is often labelled `refact`, which splits digits off
# first; its tokenizer.json does not.
SPLITTERS = {"llama": "smollm", "granitemoe": "gpt-2"}
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def read_json(path: Path) -> Json:
    result: Json = json.loads(path.read_text(encoding="utf-8"))
    return result


def read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The safetensors package cannot hand bfloat16 to numpy, so this reads the format itself."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name == "__metadata__":
            continue
        raw = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
        if entry["dtype"] == "BF16":
            values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view({"F16": "<f2", "F32": "<f4"}[entry["dtype"]]).astype(np.float32)
        yield name, values.reshape(entry["shape"])


def rename(name: str, values: Tensor, head_width: int) -> Iterator[tuple[str, Tensor]]:
    key, prefix = name.removeprefix("model.").removeprefix("text_model.").removesuffix(".weight"), ""
    if key.startswith("layers."):
        _, layer, key = key.split(".", 2)
        prefix = f"blk.{layer}."
    if key not in NAMES:
        sys.exit(f"error: {name} is a tensor that this script does not know")
    if NAMES[key] == "ffn_gate_up_exps":
        gate, up = np.split(values, 2, axis=1)
        yield prefix + "ffn_gate_exps", gate
        yield prefix + "ffn_up_exps", up
    elif NAMES[key] in ("attn_q", "attn_k"):
        # In GGUF, rope turns neighbouring components, not the two halves of a head.
        halves = values.reshape(-1, 2, head_width // 2, values.shape[1])
        yield prefix + NAMES[key], halves.swapaxes(1, 2).reshape(values.shape)
    else:
        yield prefix + NAMES[key], values


def add_shapes(writer: gguf.GGUFWriter, config: Json, head_width: int) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    splitter = tokenizer["pre_tokenizer"] or {"type": "nothing"}
    steps = [step["type"] for step in splitter.get("pretokenizers", [splitter])]
    if steps not in (["ByteLevel"], ["Digits", "ByteLevel"]):
        sys.exit(f"error: the tokenizer splits text by {steps}, and this script knows only Digits and ByteLevel")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(SPLITTERS[config["model_type"]])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    settings = read_json(folder / "tokenizer_config.json")
    writer.add_add_bos_token(settings.get("add_bos_token", False))
    if settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        yield from read_safetensors(path)


def convert(folder: Path, name: str, output: Path) -> None:
    config = read_json(folder / "config.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    if config["model_type"] == "idefics3":
        encoder, processor = output.with_name(f"mmproj-{name}-F16.gguf"), read_json(folder / "preprocessor_config.json")
        idefics3.write_encoder(encoder, name, config, processor, read_weights(folder))
        config = config["text_config"] | {"eos_token_id": read_json(folder / "generation_config.json")["eos_token_id"]}
    if config["model_type"] not in SPLITTERS or config.get("rope_scaling"):
        sys.exit(f"error: {name} is not a {' or '.join(SPLITTERS)} model with plain rope")
    head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    unfinished = output.with_name(output.name + ".part")
    writer = gguf.GGUFWriter(unfinished, config["model_type"])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    add_shapes(writer, config, head_width)
    add_tokenizer(writer, folder, config)
    for source, tensor in read_weights(folder):
        if not source.startswith(idefics3.PREFIXES):
            for target, values in rename(source, tensor, head_width):
                exact = values.ndim == 1 or target.endswith("ffn_gate_inp")
                kind = gguf.GGMLQuantizationType.F32 if exact else gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(target + ".weight", gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(output)


def download(repository: str) -> Path:
    """Goes by the branch, since a mirror may not list the commit that it names as the branch's head."""
    patterns = ["*config.json", "tokenizer.json", "model*.safetensors"]
    names = [name for name in list_repo_files(repository) if any(fnmatch(name, pattern) for pattern in patterns)]
    for name in names:
        hf_hub_download(repository, name)
    return Path(hf_hub_download(repository, "config.json")).parent


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", help="a folder, or a repository on Hugging Face")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    folder = Path(arguments.model)
    if not folder.is_dir():
        folder = download(arguments.model)
    convert(folder, Path(arguments.model).name, arguments.output)


if __name__ == "__main__":
    main()
