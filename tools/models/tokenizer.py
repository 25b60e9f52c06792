"""A made-up tokenizer of any size."""

import itertools
import string

import numpy as np

from tools.models.gguf_file import Keys
from tools.tokens import END_OF_TEXT

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# By their distance from <|endoftext|>, in a vocabulary that goes on so far.
IMAGE_TOKENS = {9: "<|vision_start|>", 10: "<|vision_end|>", 12: "<|image_pad|>"}
# As Qwen publishes them. Without a top k, the flat logits of random weights would make the sampler sort them all.
SAMPLING_KEYS: Keys = {
    "general.sampling.temp": 1.0,
    "general.sampling.top_p": 0.95,
    "general.sampling.top_k": np.int32(20),
}


def end_of_text(vocabulary: int, images: bool = False) -> int:
    """With `images`, even a small vocabulary leaves room for their tokens."""
    return min(END_OF_TEXT, vocabulary - 1 - (max(IMAGE_TOKENS) if images else 2))


def tokenizer_keys(vocabulary: int, splitter: str = "qwen35", images: bool = False) -> Keys:
    """Byte-level BPE whose merges spell every short lower-case string; special tokens keep their real ids."""
    end = end_of_text(vocabulary, images)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in visible] + [chr(256 + i) for i in range(256 - len(visible))]
    spellings = ("".join(w) for n in (2, 3, 4) for w in itertools.product(string.ascii_lowercase, repeat=n))
    words = list(itertools.islice(spellings, end - len(tokens)))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    rest = [IMAGE_TOKENS.get(i - end, f"[PAD{i}]") for i in range(end + len(special), vocabulary)]
    kinds = [1] * end + [5 if token.startswith("[PAD") else 3 for token in special + rest]
    keys = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens + words + special + rest,
        "token_type": np.array(kinds, np.int32),
        "merges": [f"{w[:-1]} {w[-1]}" for w in words],
        "eos_token_id": end + 2,
        "bos_token_id": end,
        "padding_token_id": end,
        "add_bos_token": False,
    }
    return {"tokenizer.ggml." + k: v for k, v in keys.items()} | {"tokenizer.chat_template": TEMPLATE}
