"""Starts the programs in bin/, which stay in the package so that they find each other and NVIDIA's NVRTC beside it.

Installed as scripts, they would lose both: on Windows, uv and pipx copy a tool's scripts out of its environment.
"""

import os
import sys


def start(name: str) -> None:
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    if sys.platform == "win32":
        import signal
        import subprocess

        # Windows cannot replace a process. The console sends these to the program too, which decides what they mean.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)
        sys.exit(subprocess.call([program + ".exe", *sys.argv[1:]]))
    else:
        os.execv(program, [program, *sys.argv[1:]])


def stratac() -> None:
    start("stratac")


def strata_run() -> None:
    start("strata-run")
