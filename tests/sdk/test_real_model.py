"""Both SDKs against `strata-run --serve` on SmolLM2, which `scripts/test` fetches."""

import json
import subprocess
import sys

import pydantic
import pytest
from harness import BINARIES, CHAT_TOOLS, ROOT, Server, assistant, user

MODEL = ROOT / "models" / "SmolLM2-135M-Instruct-Q8_0.gguf"
QUESTION = user("What is the capital of France?")
GREEDY = {"model": "any", "temperature": 0}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "plan.sp"
    subprocess.run([BINARIES / "stratac", "build", MODEL, "--gpu", "none", "--ctx", "2048", "-o", plan], check=True)
    with Server("strata-run", plan, "--serve", "--temperature", 0) as server:
        yield server


def test_every_api_gives_the_same_text(real):
    request = {"model": "any", "extra_body": {"stop": ["."]}}
    whole = real.openai.chat.completions.create(**request, messages=[QUESTION]).choices[0].message.content
    assert "Paris" in whole
    with real.openai.chat.completions.stream(**request, messages=[QUESTION]) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole
    with real.openai.responses.stream(**request, input=[QUESTION]) as stream:
        assert stream.get_final_response().output_text == whole
    with real.anthropic.messages.stream(**request, messages=[QUESTION], max_tokens=100) as stream:
        assert stream.get_final_text() == whole


def test_a_prompt_is_counted_and_continued_as_in_transformers(real):
    case = json.loads((ROOT / "tests/fixtures/real/SmolLM2-135M-Instruct.json").read_text())["cases"][0]
    reply = real.openai.chat.completions.create(**GREEDY, messages=case["messages"], max_tokens=4)
    assert reply.usage.prompt_tokens == len(case["prompt"])
    assert case["greedy_text"].startswith(reply.choices[0].message.content)
    by_tokens = real.openai.completions.create(**GREEDY, prompt=case["prompt"], max_tokens=4)
    assert by_tokens.choices[0].text == reply.choices[0].message.content


def test_a_follow_up_is_cached_across_another_conversation(real):
    def ask(*messages):
        return real.openai.chat.completions.create(**GREEDY, messages=list(messages), max_tokens=8)

    first = ask(QUESTION)
    real.openai.completions.create(**GREEDY, prompt="Once upon a time", max_tokens=2)
    second = ask(QUESTION, assistant(first.choices[0].message.content), user("And of Italy?"))
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert "Rome" in second.choices[0].message.content


def test_a_schema_is_enforced_in_every_api(real):
    messages = [user("Describe Paris as JSON.")]
    chat = real.openai.chat.completions.parse(**GREEDY, messages=messages, response_format=City)
    response = real.openai.responses.parse(**GREEDY, input=messages, text_format=City)
    config = {"format": {"type": "json_schema", "schema": City.model_json_schema() | {"additionalProperties": False}}}
    message = real.anthropic.messages.create(model="any", max_tokens=200, messages=messages, output_config=config)
    assert isinstance(chat.choices[0].message.parsed, City) and isinstance(response.output_parsed, City)
    City.model_validate_json(message.content[0].text)


def test_a_demanded_call_fits_its_schema(real):
    tool = {"type": "function", "function": {"name": "city", "parameters": City.model_json_schema()}}
    tool["function"]["parameters"]["additionalProperties"] = False
    reply = real.openai.chat.completions.create(
        **GREEDY, messages=[QUESTION], tools=[*CHAT_TOOLS, tool], tool_choice=tool
    )
    (made,) = reply.choices[0].message.tool_calls
    assert made.function.name == "city" and City.model_validate_json(made.function.arguments)


def test_the_measuring_script_runs(real):
    arguments = ["--port", str(real.port), "--tokens", "200", "--depth", "50", "--generate", "8", "--repeats", "1"]
    script = [sys.executable, "-m", "tools.bench.serve", *arguments]
    lines = [
        json.loads(line)
        for line in subprocess.run(script, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    ]
    assert all(line["cached_tokens"] > 150 for line in lines if line["case"].startswith("follow-up"))
    assert lines[-1]["case"] == "decode" and lines[-1]["tokens_per_second"] > 0
