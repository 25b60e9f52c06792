"""What the driver says of the GPUs."""

import subprocess


def used_vram_mib() -> int:
    """Over all GPUs."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))
