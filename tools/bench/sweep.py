"""Builds a plan for each value of some entries of the GPU kernels' tuning table, profiles them, and ranks the values.

    python3 -m tools.bench.sweep model.gguf expert_gemm_tokens=32,128 gemv_warps=5,20 \\
        --build='--gpu h100 --ctx 16k --chunk 8192' --run='--depths 8192 --window 4'

Each variant differs from the default in one entry. docs/tuning.md explains the report.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from tools.command import parser_for

# A program's profile, as `strata-run --bench --profile --json` prints it.
Profile = dict[str, Any]
# A plan's profiles, by a heading that names the program.
Profiles = dict[str, Profile]
# A kernel's name and variant.
Kernel = tuple[str, str]


@dataclass(frozen=True)
class Variant:
    entry: str
    value: int

    def __str__(self) -> str:
        return f"{self.entry}={self.value}"


class Failure(Exception):
    """What a program said when it failed."""


def output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise Failure(str(error)) from error
    if result.returncode:
        said = (result.stderr.strip() or result.stdout.strip()).splitlines()
        first = next((index for index, line in enumerate(said) if line.startswith("error")), 0)
        raise Failure(
            " ".join(takewhile(bool, said[first : first + 3])) or f"{command[0]} ended with {result.returncode}"
        )
    return result.stdout


class Programs:
    """All plans go in one folder, where they share a pack."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder

    def build(self, variant: Variant | None) -> Path:
        plan = self.folder / f"{variant or 'default'}.sp"
        tune = ["--tune", str(variant)] if variant else []
        output_of([self.args.stratac, "build", self.args.model, *self.args.build, *tune, "-o", str(plan)])
        return plan

    def profile(self, plan: Path) -> Profiles:
        lines = output_of([self.args.strata_run, str(plan), "--bench", "--profile", "--json", *self.args.run])
        return {
            "{program} of {tokens} at depth {depth}".format_map(profile): profile
            for profile in map(json.loads, lines.splitlines())
        }


def kernels(profile: Profile) -> dict[Kernel, dict[str, Any]]:
    return {(row["name"], row["variant"]): row for row in profile["variants"]}


def changed(one: Profile, other: Profile) -> set[Kernel]:
    first, second = ({(key, row["launch_hash"]) for key, row in kernels(profile).items()} for profile in (one, other))
    return {key for key, _ in first ^ second}


def ranking(profiles: dict[str, Profile], affected: set[Kernel]) -> list[str]:
    """A line for each value, fastest first by the affected kernels: in the graph, or failing that alone."""
    lines = []
    for label, profile in profiles.items():
        rows = [row for key, row in kernels(profile).items() if key in affected]
        alone, marginal = sum(row["us_total"] for row in rows), [row["marginal_us_total"] for row in rows]
        in_graph = None if None in marginal else sum(marginal)
        registers, spills = (max((row[key] for row in rows), default=0) for key in ("registers", "local_bytes"))
        shown = "-" if in_graph is None else f"{in_graph:.1f}"
        line = f"{label:>14}{alone:12.1f}{shown:>12}{profile['run_us']:12.1f}{registers:11}{spills:13}"
        lines.append((alone if in_graph is None else in_graph, line))
    heading = f"{'value':>14}{'us alone':>12}{'in graph':>12}{'whole run':>12}{'registers':>11}{'local bytes':>13}"
    return [heading, *(line for _, line in sorted(lines))]


def report(entry: str, default: Profiles, again: Profiles, values: dict[str, Profiles]) -> None:
    idle = dict.fromkeys(values)
    for program, usual in default.items():
        present = {value: profiles[program] for value, profiles in values.items() if program in profiles}
        for value in values.keys() - present.keys():
            print(f"\n{entry}={value} has no {program}: its layout differs, so fix --chunk in --build")
        differences = {value: changed(usual, profile) for value, profile in present.items()}
        idle = {value: None for value in idle if differences.get(value) == set()}
        if affected := {kernel for difference in differences.values() for kernel in difference}:
            print(f"\n{entry}, {program}: {', '.join(sorted({name for name, _ in affected}))}")
            print(*ranking({"default": usual, "default again": again[program], **present}, affected), sep="\n")
    if idle:
        print(f"\n{entry}={','.join(idle)} changes none of the kernels that were timed", flush=True)


def sweep(programs: Programs, variants: list[Variant], jobs: int) -> None:
    # Alone, since it writes the pack and most of the kernel cache.
    default_plan = programs.build(None)
    with ThreadPoolExecutor(jobs) as pool:
        builds = {variant: pool.submit(programs.build, variant) for variant in variants}
    default = programs.profile(default_plan)
    for entry in dict.fromkeys(variant.entry for variant in variants):
        values = {}
        for variant in (variant for variant in builds if variant.entry == entry):
            try:
                values[str(variant.value)] = programs.profile(builds[variant].result())
            except Failure as failure:
                print(f"\n{variant} is skipped: {failure}", flush=True)
        if values:
            report(entry, default, programs.profile(default_plan), values)
            sys.stdout.flush()


def variants_of(text: str) -> list[Variant]:
    entry, _, values = text.partition("=")
    if not entry.isidentifier() or not all(value.isdecimal() for value in values.split(",")):
        raise argparse.ArgumentTypeError(f"`{text}` is not NAME=VALUE,VALUE,..")
    return [Variant(entry, int(value)) for value in values.split(",")]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("entries", nargs="+", type=variants_of, metavar="NAME=VALUE,..")
    parser.add_argument("--build", type=shlex.split, default=[], metavar="OPTIONS", help="for stratac build")
    parser.add_argument("--run", type=shlex.split, default=[], metavar="OPTIONS", help="for strata-run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="builds at a time (default: all cores)")
    parser.add_argument("--stratac", default="stratac", metavar="PROGRAM")
    parser.add_argument("--strata-run", default="strata-run", metavar="PROGRAM")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if any(option.partition("=")[0] in ("--tune", "-o", "--output") for option in args.build):
        parser.error("the sweep sets --tune and --output itself; leave them out of --build")
    variants = list(dict.fromkeys(variant for entry in args.entries for variant in entry))
    with tempfile.TemporaryDirectory(prefix="strata-sweep.") as folder:
        try:
            sweep(Programs(args, Path(folder)), variants, args.jobs)
        except Failure as failure:
            sys.exit(f"the default plan failed: {failure}")


if __name__ == "__main__":
    main()
