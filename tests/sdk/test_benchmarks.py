"""The benchmarks that start a server of their own measure the work that they say. Their times are not checked."""

import json
import subprocess
import sys

import pytest
from harness import BINARIES, ROOT

MODEL = ROOT / "tests/fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf"


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "plan.sp"
    options = ["--gpu", "none", "--ctx", "2048", "--sequences", "4", "--conversations", "64MiB", "-o", plan]
    subprocess.run([BINARIES / "stratac", "build", MODEL, *options], check=True)

    def run(tool, *arguments):
        command = [sys.executable, "-m", tool, "--vocabulary=256", *arguments, "--", BINARIES / "strata-run", plan]
        output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


def test_follow_ups_read_only_what_is_new(measure):
    *follow_ups, long = measure("tools.bench.latency", "--depth=300", "--follow-ups=30,90", "--long=600")
    assert [(line["follow_up"], line["tokens_read"]) for line in follow_ups] == [(30, 30), (90, 90)]
    assert long["behind"] == 600 and len(long["first_token_s"]) == 5


def test_clients_are_timed_with_their_prompts_cached(measure):
    (line,) = measure("tools.bench.clients", "--clients=4", "--depth=200", "--generate=16")
    assert (line["tokens_read"], line["tokens_generated"]) == (4, 64)
