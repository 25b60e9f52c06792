#!/usr/bin/env python3
"""Print the licences of the crates that are built into the two programs, which most of them require of a binary.

licenses.py TARGET
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], encoding="utf-8")


def main(target: str) -> None:
    options = ["--edges=normal,no-proc-macro", "--prefix=none", f"--target={target}"]
    tree = cargo("tree", "--package=stratac", "--package=strata-run", *options)
    built_in = {tuple(line.split()[:2]) for line in tree.splitlines()}
    users: dict[str, list[str]] = defaultdict(list)
    print("The programs contain Rust's standard library (MIT OR Apache-2.0) and these crates:\n")
    for crate in json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))["packages"]:
        if crate["source"] is None or (crate["name"], f"v{crate['version']}") not in built_in:
            continue
        print(f"{crate['name']} {crate['version']}: {crate['license']}, {crate['repository']}")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(("LICEN", "COPY", "NOTICE")):
                users[file.read_text("utf-8", "replace").strip()].append(crate["name"])
    for text, names in users.items():
        print(f"\n{'=' * 80}\n{', '.join(names)}\n{'=' * 80}\n\n{text}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
