"""Chat completions and completions, through the official SDK."""

import json

import openai
import pydantic
import pytest
from harness import CHAT_TOOLS, call, raw_script, script, user


def create(server, text, **more):
    return server.openai.chat.completions.create(model="any", messages=[user(text)], **more)


def test_models_give_the_real_context(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.context_length) == ("scripted", 32768)
    assert server.openai.models.retrieve("scripted").id == server.anthropic.models.list().data[0].id


def test_reasoning_is_split_from_the_answer(server):
    reply = create(server, script("Héllo 🦙", "Think."))
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("Héllo 🦙", "Think.")
    assert (reply.object, choice.finish_reason) == ("chat.completion", "stop")
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (22, 8)


def test_a_stream_has_one_id_a_role_first_and_usage_last(server):
    chunks = list(create(server, script("你好 🦙", "Hm."), stream=True, stream_options={"include_usage": True}))
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    assert len({chunk.id for chunk in chunks}) == 1 and deltas[0].role == "assistant"
    assert [delta.content for delta in deltas if delta.content] == list("你好 🦙")
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1] if chunk.choices[0].finish_reason] == ["stop"]
    assert chunks[-1].choices == [] and chunks[-1].usage.prompt_tokens_details.cached_tokens >= 0


def test_the_stream_helper_assembles_two_calls(server):
    text = script(f"Editing.\n\n{call(code='00742', line='3.0', tags='')}\n{call()}")
    with server.openai.chat.completions.stream(model="any", messages=[user(text)], tools=CHAT_TOOLS) as stream:
        deltas = [d for e in stream if e.type == "chunk" for d in e.chunk.choices[0].delta.tool_calls or []]
        (choice,) = stream.get_final_completion().choices
    firsts = [next(delta for delta in deltas if delta.index == index) for index in (0, 1)]
    assert [(first.type, first.function.name) for first in firsts] == [("function", "edit")] * 2
    assert firsts[0].id != firsts[1].id and all(isinstance(first.id, str) for first in firsts)
    for result in (choice, create(server, text, tools=CHAT_TOOLS).choices[0]):
        arguments = [json.loads(made.function.arguments) for made in result.message.tool_calls]
        assert arguments == [{"code": "00742", "line": 3}, {}]
        assert (result.message.content, result.finish_reason) == ("Editing.", "tool_calls")


def test_whitespace_in_an_argument_is_kept(server):
    code = "        return 1\n\n"
    (made,) = create(server, script(call(code=code)), tools=CHAT_TOOLS).choices[0].message.tool_calls
    assert json.loads(made.function.arguments) == {"code": code}


def test_a_tag_in_reasoning_is_a_call_only_at_the_start_of_a_line(server):
    thought = f"I might write {call()} later."
    message = create(server, script("No.", thought), tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls) == (thought, "No.", None)
    message = create(server, raw_script(f"Now.\n{call(code='x')}"), tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("Now.", None, 1)


def test_a_call_that_is_cut_off_does_not_look_valid(server):
    (choice,) = create(server, script(call(code="x" * 200)), tools=CHAT_TOOLS, max_tokens=80).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)


def test_tool_choice(server):
    two = script(f"{call(code='a')}\n{call(code='b')}")
    assert len(create(server, two, tools=CHAT_TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert create(server, two, tools=CHAT_TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    other = {"type": "function", "function": {"name": "look"}}
    for choice, names in [(other, {"look"}), ("required", {"look", "edit"})]:
        reply = create(server, script(call("nope", code="a"), "Hm."), tools=[*CHAT_TOOLS, other], tool_choice=choice)
        (made,) = reply.choices[0].message.tool_calls
        assert made.function.name in names and reply.choices[0].finish_reason == "tool_calls"
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        create(server, "Hi.", tools=CHAT_TOOLS, tool_choice=other)


def test_stop_strings_act_after_the_reasoning(server):
    (choice,) = create(server, script("one END two", "The END?"), stop="END").choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "The END?",
        "one ",
        "stop",
    )


def test_a_budget_ends_the_reasoning(server):
    message = create(server, script("Done.", "x" * 100), extra_body={"reasoning_budget": 10}).choices[0].message
    assert (message.reasoning_content, message.content) == ("x" * 10, "Done.")


def test_an_empty_answer_is_counted_and_not_filled_with_reasoning(server):
    before = server.metric("empty_answers_total")
    message = create(server, raw_script("Only thoughts.")).choices[0].message
    assert (message.reasoning_content, message.content) == ("Only thoughts.", "")
    assert server.metric("empty_answers_total") == before + 1


def test_seeds_and_logprobs(server):
    def sample(seed, **more):
        return create(server, "Noise.", seed=seed, max_tokens=20, reasoning_effort="none", **more).choices[0]

    assert sample(1).message.content == sample(1).message.content != sample(-2).message.content
    choice = sample(1, temperature=0, logprobs=True, top_logprobs=3)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert entry.logprob == entry.top_logprobs[0].logprob >= entry.top_logprobs[2].logprob
    assert sample(1, logit_bias={str(ord("!")): 100}).message.content == "!" * 20


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    tame: bool
    legs: int = pydantic.Field(ge=0, le=8)


def test_a_schema_is_enforced_on_noise_and_after_reasoning(server):
    for text, more in [("Noise.", {"reasoning_effort": "none"}), (script("no", "Hm."), {}), (raw_script("Hm."), {})]:
        reply = server.openai.chat.completions.parse(model="any", messages=[user(text)], response_format=Pet, **more)
        assert isinstance(reply.choices[0].message.parsed, Pet)


def test_a_schema_leaves_tools_callable(server):
    reply = create(server, script(call(code="a")), tools=CHAT_TOOLS, response_format={"type": "json_object"})
    assert reply.choices[0].finish_reason == "tool_calls"


def test_what_would_change_the_meaning_is_refused(server):
    unenforceable = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}
    for more in [{"n": 99}, {"response_format": unenforceable}, {"temperature": -1}, {"max_tokens": 0}]:
        with pytest.raises(openai.BadRequestError):
            create(server, "Hi.", **more)


def test_completions_take_text_or_tokens_and_parse_nothing(server):
    said = f"a</think>{call()}"
    complete = server.openai.completions.create
    assert complete(model="any", prompt=raw_script(said)).choices[0].text == said
    assert "".join(c.choices[0].text for c in complete(model="any", prompt=[raw_script(said)], stream=True)) == said
    by_text, by_tokens = (complete(model="any", prompt=p, max_tokens=5, seed=3, logprobs=2) for p in ("ab", [97, 98]))
    assert by_text.choices == by_tokens.choices and by_text.choices[0].finish_reason == "length"
    assert by_text.choices[0].logprobs.text_offset == [0, 1, 2, 3, 4]
    assert complete(model="any", prompt=[97, 98], max_tokens=5, seed=3, echo=True).choices[0].text == (
        "ab" + by_text.choices[0].text
    )
    for prompt in ([9999], "", ["a", "b"]):
        with pytest.raises(openai.BadRequestError):
            complete(model="any", prompt=prompt)
