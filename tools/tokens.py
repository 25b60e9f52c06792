"""The fixed stream of tokens that benchmarks and checks read, the same as in `strata-run --bench`."""

import numpy as np
from numpy.typing import NDArray

# Qwen's first special token. All before it are text.
END_OF_TEXT = 248044
# Sequence s of a batch reads the stream from s times this.
SEQUENCE_SPACING = 1 << 20


def stream(count: int, vocabulary: int = END_OF_TEXT, first: int = 0) -> NDArray[np.int32]:
    """Token i is splitmix64(i), modulo the number of text tokens."""
    z = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.array((z ^ z >> np.uint64(31)) % np.uint64(min(vocabulary, END_OF_TEXT)), np.int32)
