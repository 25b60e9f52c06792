"""The image encoder of a Hugging Face `idefics3` model, as llama.cpp's `mmproj` files have it."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.models.gguf_file import write
from tools.models.weights import Tensor

PREFIXES = ("model.vision_model.", "model.connector.")
NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def tensor(name: str, values: NDArray[np.float32]) -> Tensor:
    (key, suffix), prefix = name.split(".", 2)[2].rsplit(".", 1), ""
    if key.startswith("encoder.layers."):
        _, _, layer, key = key.split(".", 3)
        prefix = f"v.blk.{layer}."
    if key not in NAMES:
        sys.exit(f"error: {name} is a tensor that this script does not know")
    kind = "F32" if values.ndim == 1 or key == "embeddings.position_embedding" else "F16"
    return Tensor(f"{prefix}{NAMES[key]}.{suffix}", list(values.shape[::-1]), kind, values=lambda _random, _n: values)


def write_encoder(
    path: Path,
    name: str,
    config: dict[str, Any],
    processor: dict[str, Any],
    weights: Iterable[tuple[str, NDArray[np.float32]]],
) -> None:
    own = config["vision_config"]
    vision = {
        "block_count": own["num_hidden_layers"],
        "embedding_length": own["hidden_size"],
        "feed_forward_length": own["intermediate_size"],
        "attention.head_count": own["num_attention_heads"],
        "attention.layer_norm_epsilon": own["layer_norm_eps"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
        "patch_size": own["patch_size"],
        "image_size": own["image_size"],
        "preproc_image_size": processor["size"]["longest_edge"],
        "image_mean": np.float32(processor["image_mean"]),
        "image_std": np.float32(processor["image_std"]),
    }
    general = {"general.architecture": "clip", "general.name": name, "clip.projector_type": "idefics3"}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    tensors = [tensor(source, values) for source, values in weights if source.startswith(PREFIXES)]
    write(str(path), general | flags | {f"clip.vision.{key}": value for key, value in vision.items()}, tensors)
