"""The cache and speculation on the tiny fixture, whose state and draft block are of the real kind."""

import subprocess

import pytest
from harness import BINARIES, COMPLETIONS, ROOT, Server

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "plan.sp"
    model = [FIXTURES / "qwen4exp-tiny-mixed-00001-of-00002.gguf", "--draft", FIXTURES / "qwen4exp-tiny-mtp.gguf"]
    target = ["--gpu", "none", "--ctx", "1024", "--chunk", "64", "--precision", "float"]
    subprocess.run([BINARIES / "stratac", "build", *model, *target, "-o", plan], check=True)
    return plan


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
