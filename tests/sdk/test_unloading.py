"""`--idle-unload`, on a CPU plan and on an emulated GPU that has room for the plan only once."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from harness import BINARIES, COMPLETIONS, ROOT, Server, wait_until

MODEL = ROOT / "tests/fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf"
REQUEST = {"prompt": [5, 6, 7], "max_tokens": 2, "temperature": 0, "logprobs": 0, "ignore_eos": True}
# Those of the end-to-end tests, whose kernels are then compiled only once.
GPU_OPTIONS = (
    "--gpu rtx3060:12GB --checked --precision float --expert-slots 5 --ctx 320 --chunk 300 --conversations 16MiB"
)
IDLE = ("--serve", "--threads", 1, "--idle-unload", 0.2)


def build(folder, compiler, *options):
    plan = folder / "plan.sp"
    subprocess.run([BINARIES / compiler, "build", MODEL, *options, "-o", plan], check=True)
    return plan


@pytest.fixture
def cpu_plan(tmp_path):
    return build(tmp_path, "stratac", "--gpu", "none", "--ctx", "256", "--conversations", "700MB")


def wait_for_unloading(server):
    wait_until(lambda: not server.status()["loaded"])


def answer(server):
    return server.json(COMPLETIONS, REQUEST)["choices"][0]["logprobs"]["token_logprobs"]


def mapped_bytes(server):
    return 1024 * int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_the_memory_is_given_back_and_the_next_request_is_answered(cpu_plan):
    with Server("strata-run", cpu_plan, *IDLE) as server:
        expected = answer(server)
        for _ in range(3):
            wait_for_unloading(server)
            assert mapped_bytes(server) < 200e6
            assert ".pack" not in Path(f"/proc/{server.process.pid}/maps").read_text()
            assert server.json("/health") and server.open("/").status == 200 and server.json("/props")["is_sleeping"]
            assert server.json("/tokenize", {"content": "Hi"})["tokens"] and server.metric("model_loaded") == 0
            assert answer(server) == expected
        wait_for_unloading(server)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and server.log.count("is ready on the CPU") >= 4


def test_weights_that_were_damaged_meanwhile_are_noticed(cpu_plan):
    with Server("strata-run", cpu_plan, *IDLE) as server:
        wait_for_unloading(server)
        (pack,) = cpu_plan.parent.glob("*.pack")
        data = pack.read_bytes()
        pack.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
        assert pack.name in server.json(COMPLETIONS, REQUEST, status=500)["error"]["message"]
        assert server.process.wait(60) == 3


@pytest.fixture(scope="module")
def gpu_plan(tmp_path_factory):
    cache = ["--cache", BINARIES / "deps/kernel-cache"]
    return build(tmp_path_factory.mktemp("plan"), "stratac-emulated", *GPU_OPTIONS.split(), *cache)


def test_a_gpu_is_released_and_checked_again(gpu_plan, tmp_path):
    profile = tmp_path / "routing.json"
    with Server("strata-run-emulated", gpu_plan, *IDLE, "--save-routing", profile, "--link-share", 1) as server:
        seen = []
        for _ in range(2):
            logprobs = answer(server)
            wait_for_unloading(server)
            picks = sum(map(sum, json.loads(profile.read_text())["picks"].values()))
            seen.append((logprobs, picks, server.metric("expert_lookups_total")))
        assert seen[1] == (pytest.approx(seen[0][0], abs=0.02), 2 * seen[0][1], 2 * seen[0][2]) and seen[0][1]
        assert server.log.count("known answers") == server.log.count("is ready on GPU") >= 2


def test_while_the_gpu_is_taken_requests_are_refused_and_the_server_stays(gpu_plan):
    taken = "--emulate-error=cuDevicePrimaryCtxRetain:2"
    with Server("strata-run-emulated", gpu_plan, *IDLE, "--skip-checks", taken) as server:
        wait_for_unloading(server)
        for _ in range(2):
            assert "other programs" in server.json(COMPLETIONS, REQUEST, status=503)["error"]["message"]
        assert server.json("/health") and server.status()["waiting"] == 0
