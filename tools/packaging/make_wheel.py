#!/usr/bin/env python3
"""Pack the programs of an unpacked release archive as a wheel.

make_wheel.py ARCHIVE_FOLDER PLATFORM_TAG OUTPUT_FOLDER
"""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LICENSES = ["LICENSE-APACHE", "LICENSE-MIT", "NOTICE", "THIRD-PARTY-LICENSES"]


def nvrtc_requirement() -> str:
    """The one that `stratac install-nvrtc` installs."""
    source = (ROOT / "compiler/src/nvrtc/mod.rs").read_text()
    (requirement,) = set(re.findall(r"nvidia-cuda-nvrtc-cu\d+==[\d.]+", source))
    return str(requirement)


def metadata(package: dict[str, str], readme: str) -> str:
    fields = [
        "Metadata-Version: 2.4",
        "Name: stratac",
        f"Version: {package['version']}",
        "Summary: An ahead-of-time compiler and a small runtime for language models on NVIDIA cards",
        f"License-Expression: {package['license']}",
        *(f"License-File: {name}" for name in LICENSES),
        "Requires-Python: >=3.8",
        f"Requires-Dist: {nvrtc_requirement()}",
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", readme])


def main(archive: Path, platform: str, output: Path) -> None:
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder)
        shutil.copytree(archive / "bin", top / "stratac/bin")
        shutil.copy(Path(__file__).with_name("launcher.py"), top / "stratac/__init__.py")
        info = top / f"stratac-{package['version']}.dist-info"
        (info / "licenses").mkdir(parents=True)
        for name in LICENSES:
            shutil.copy(archive / name, info / "licenses")
        files = {
            "METADATA": metadata(package, (archive / "README.md").read_text("utf-8")),
            "WHEEL": f"Wheel-Version: 1.0\nGenerator: strata\nRoot-Is-Purelib: false\nTag: py3-none-{platform}\n",
            "entry_points.txt": "[console_scripts]\nstratac = stratac:stratac\nstrata-run = stratac:strata_run\n",
        }
        for name, text in files.items():
            (info / name).write_text(text, "utf-8")
        subprocess.run([sys.executable, "-m", "wheel", "pack", top, "--dest-dir", output], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
