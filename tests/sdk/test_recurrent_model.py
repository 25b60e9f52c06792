"""The engine on the tiny fixture, whose state and draft block are of the real kind."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARIES, COMPLETIONS, ROOT, Server

FIXTURES = ROOT / "tests" / "fixtures"


def build(folder, *options):
    model = [FIXTURES / "qwen4exp-tiny-mixed-00001-of-00002.gguf", "--draft", FIXTURES / "qwen4exp-tiny-mtp.gguf"]
    target = ["--gpu", "none", "--ctx", "1024", "--chunk", "64", "--precision", "float"]
    subprocess.run([BINARIES / "stratac", "build", *model, *target, *options, "-o", folder / "plan.sp"], check=True)
    return folder / "plan.sp"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plan"), "--sequences", "1")


@pytest.fixture(scope="module")
def plan_for_four(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plan"), "--sequences", "4")


def complete(server, prompt):
    request = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    reply = server.json(COMPLETIONS, request)
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_resumed_prompt_gives_the_same_answer_as_a_fresh_one(plan):
    first, other = ([index * step % 370 for index in range(1, 152)] for step in (7, 11))
    prompts = [first + [5, 6, 7], first[:140] + other[:30], first]
    expected = []
    for prompt in prompts:
        with Server("strata-run", plan, "--serve", "--speculation", "off") as fresh:
            expected.append(complete(fresh, prompt)[0])
    with Server("strata-run", plan, "--serve") as server:
        complete(server, first)
        for prompt, logprobs, resumed_at in zip(prompts, expected, [150, 128, 150], strict=True):
            complete(server, other)
            assert complete(server, prompt) == (pytest.approx(logprobs, abs=0.02), resumed_at)


def tokens_of(server, prompt, max_tokens):
    request = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    logprobs = server.json(COMPLETIONS, request)["choices"][0]["logprobs"]
    return logprobs["tokens"], logprobs["token_logprobs"]


def check_against_solo_runs(plan, count, length, max_tokens):
    """Sends prompts at once that share a prefix in pairs. Returns the most requests that were seen running."""
    prompts = [[index * (7 + number // 2) % 200 for index in range(1, length)] + [number] for number in range(count)]
    command = ("strata-run", plan, "--serve", "--threads", 1)
    with Server(*command) as solo:
        expected = [tokens_of(solo, prompt, max_tokens) for prompt in prompts]
    with Server(*command) as server, ThreadPoolExecutor(count) as clients:
        answers, most = [clients.submit(tokens_of, server, prompt, max_tokens) for prompt in prompts], 0
        while not all(answer.done() for answer in answers):
            most = max(most, server.status()["running"])
            time.sleep(0.01)
        assert [answer.result() for answer in answers] == expected
    return most


def test_requests_take_turns_and_each_gets_its_solo_answer(plan):
    assert check_against_solo_runs(plan, 4, 100, 60) > 1


def test_requests_share_steps_and_each_gets_its_solo_answer(plan_for_four):
    assert check_against_solo_runs(plan_for_four, 6, 100, 60) > 1


def test_requests_take_turns_on_a_plan_of_format_1():
    check_against_solo_runs(FIXTURES / "stored/format-1/plan.sp", 3, 20, 30)


def bench(plan, *options):
    command = [BINARIES / "strata-run", plan, "--bench", "--json", "--threads", "1", "--depths", "40", *options]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_the_benchmark_can_set_how_many_guesses_are_right(plan):
    for acceptance in (0, 1):
        line = bench(plan, "--speculate", "--speculation", "draft", "--acceptance", str(acceptance))
        assert line["derived_at_acceptance"] == acceptance and line["speculative_decode"] > 0
        assert line["accepted"] == acceptance * line["drafted"]


def test_the_benchmark_decodes_as_many_sequences_as_the_plan_has(plan, plan_for_four):
    line = bench(plan_for_four, "--sequences", "2")
    assert line["sequences"] == 2 and line["decode"] > 0
    command = [BINARIES / "strata-run", plan, "--bench", "--sequences", "2"]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode == 4 and "`--sequences 2`" in refused.stderr
