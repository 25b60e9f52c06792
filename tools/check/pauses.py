"""Stops strata-run again and again in the middle of its work, and compares its logits with an undisturbed run's.

    python3 -m tools.check.pauses plan.sp --step 1 --tokens 2048           in decode
    python3 -m tools.check.pauses plan.sp --step 8192 --tokens 32768       in prefill

Other options go to strata-run. Exits 1 if the run fails, or if the logits differ by more than rounding explains.
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tools.check.compare import COMPARED, STANDIN_LIMITS, Floats, log_softmax
from tools.command import parser_for
from tools.tokens import stream

ROWS = 128


def score(command: list[str], logits: Path, pauses: list[float], gap: float) -> tuple[Floats, int]:
    """Gives the log-probabilities, and how many steps ran again."""
    with subprocess.Popen([*command, "--logits", str(logits)], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log = [process.stderr.readline()]
        while log[-1] and "is ready" not in log[-1]:
            log.append(process.stderr.readline())
        for seconds in pauses:
            time.sleep(gap)
            process.send_signal(signal.SIGSTOP)
            if logits.exists():
                process.kill()
                sys.exit("error: the run ended before its pause; give more --tokens")
            time.sleep(seconds)
            process.send_signal(signal.SIGCONT)
        log += process.stderr
    if process.returncode:
        sys.exit(f"FAILED with exit code {process.returncode}: {''.join(log)}")
    return log_softmax(np.load(logits)), sum("runs again" in line for line in log)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("plan")
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--pauses", type=float, nargs="+", default=[1, 5, 90], metavar="SECONDS")
    parser.add_argument("--gap", type=float, default=0.15, help="seconds of work before each pause")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, stream(args.tokens))
        command = ["strata-run", args.plan, "--score", str(tokens), "--every", str(args.tokens // ROWS), *options]
        want, _ = score(command, Path(folder, "undisturbed.npy"), [], args.gap)
        got, repeated = score(command, Path(folder, "paused.npy"), args.pauses, args.gap)
    best = np.argsort(want)[:, -COMPARED:]
    error, limit = np.abs(np.take_along_axis(got - want, best, 1)).mean(), STANDIN_LIMITS["mean_error"]
    print("ok" if error <= limit else "FAILED", f"mean_error {error:.4g} (limit {limit}); {repeated} steps ran again")
    sys.exit(0 if error <= limit else 1)


if __name__ == "__main__":
    main()
