"""Times random reads of a large file that is not cached, which bound what an n-gram table on that disk allows.

    python3 -m tools.bench.disk model-00002-of-00002.gguf

Drops the file from the cache, and prints a JSON line. Needs Linux.
"""

import json
import os
import random
import time
from pathlib import Path

from tools.command import parser_for

PAGE_BYTES, TOKEN_ROWS, CHUNK_TOKENS, STEPS = 4096, 16, 4096, 500


def read_together(descriptor: int, pages: list[int]) -> float:
    """Asks for all the pages, and then waits for each. Returns the seconds that took."""
    started = time.perf_counter()
    for page in pages:
        os.posix_fadvise(descriptor, page * PAGE_BYTES, PAGE_BYTES, os.POSIX_FADV_WILLNEED)
    for page in pages:
        os.pread(descriptor, 1, page * PAGE_BYTES)
    return time.perf_counter() - started


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    count, wanted = path.stat().st_size // PAGE_BYTES, TOKEN_ROWS * (STEPS + CHUNK_TOKENS)
    if count < wanted:
        parser.error(f"{path} must have at least {wanted * PAGE_BYTES} bytes")
    pages = random.Random(0).sample(range(count), wanted)
    steps, chunk = pages[: TOKEN_ROWS * STEPS], pages[TOKEN_ROWS * STEPS :]
    with path.open("rb") as file:
        os.fsync(file)
        for advice in (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_RANDOM):
            os.posix_fadvise(file.fileno(), 0, 0, advice)
        step_seconds = sum(read_together(file.fileno(), steps[step::STEPS]) for step in range(STEPS)) / STEPS
        rate = len(chunk) / read_together(file.fileno(), chunk)
    print(json.dumps({"one_tokens_rows_us": round(1e6 * step_seconds), "reads_per_second": round(rate)}))


if __name__ == "__main__":
    main()
