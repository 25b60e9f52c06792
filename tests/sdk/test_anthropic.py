"""The Messages API, as the SDK and Claude Code use it."""

import json

from harness import MESSAGES, MESSAGES_TOOLS, RECITE, assistant, call, script, spell, user

BASE = {"model": "any", "max_tokens": 16000}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def recite(server, path=MESSAGES, **request):
    return spell(server.json(path, {**BASE, **request})["content"][-1]["text"])


def test_the_stream_helper_assembles_thinking_text_and_a_call(server):
    messages = [user(script(f"On it.\n\n{call(code='a', line=2)}", "Hm."))]
    request = {**BASE, "messages": messages, "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    with server.anthropic.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == "On it."
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**request)
    del request["max_tokens"]
    counted = server.anthropic.messages.count_tokens(**request).input_tokens
    for message in (streamed, whole):
        thinking, text, made = message.content
        assert (thinking.thinking, text.text, made.name, made.input) == (
            "Hm.",
            "On it.",
            "edit",
            {"code": "a", "line": 2},
        )
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
    assert whole.usage.cache_read_input_tokens > 0


def test_events_come_in_order_and_are_named_by_their_type(server):
    request = {**BASE, "messages": [user(script("a", "b"))], "thinking": {"type": "adaptive"}, "stream": True}
    with server.open(MESSAGES, request) as response:
        frames = [frame.split("\n") for frame in response.read().decode().strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop", "message_delta", "message_stop"),
    ]


def test_stop_reasons(server):
    def create(text, **more):
        return server.anthropic.messages.create(**{**BASE, "messages": [user(script(text))], **more})

    assert [(block.type, block.text) for block in create("Plain.").content] == [("text", "Plain.")]
    assert create("a").stop_reason == "end_turn"
    stopped = create("a;b", stop_sequences=[";"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", ";", "a")
    cut = create(call(code="x" * 200), tools=MESSAGES_TOOLS, max_tokens=80)
    assert (cut.stop_reason, cut.content) == ("max_tokens", [])


def test_a_streamed_call_that_is_cut_off_never_stops(server):
    request = {**BASE, "max_tokens": 80, "messages": [user(script(call(code="x" * 200)))], "tools": MESSAGES_TOOLS}
    with server.anthropic.messages.stream(**request) as stream:
        assert "content_block_stop" not in [event.type for event in stream]
        assert stream.get_final_message().stop_reason == "max_tokens"


def test_a_last_assistant_message_is_continued(server):
    reply = server.anthropic.messages.create(**BASE, messages=[user(script("The sky is blue.")), assistant("The sky")])
    assert reply.content[0].text == " is blue."


def test_the_attribution_block_does_not_reach_the_prompt(server):
    def prompt(stamp):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Be brief.")]
        return recite(server, system=system, messages=[user(RECITE)])

    assert prompt("1a") == prompt("2b") and prompt("3c").startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_late_system_entry_stays_in_place_after_the_results(server):
    uses = [{"type": "tool_use", "id": name, "name": "edit", "input": {"code": name}} for name in "ab"]
    messages = [
        user(RECITE),
        assistant(
            [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "thinking", "thinking": "So.", "signature": "?"},
                *uses,
            ]
        ),
        {"role": "system", "content": "Note."},
        {"role": "system", "content": []},
        user(
            [
                {"type": "tool_result", "tool_use_id": "b", "content": [IMAGE], "is_error": True},
                {"type": "tool_result", "tool_use_id": "a", "content": "Fine.", "cache_control": {"type": "ephemeral"}},
                {"type": "text", "text": "Go on."},
            ]
        ),
    ]
    extras = {"output_config": {"effort": "high"}, "context_management": {}, "metadata": {"user_id": "u"}}
    tools = [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    turns = recite(server, f"{MESSAGES}?beta=true", messages=messages, tools=tools, **extras).split("<|im_end|>\n")
    assert "Effort: xhigh" in turns[0] and "web_search" not in turns[0] and "<think>\nSo.\n</think>" in turns[2]
    assert [turn.removeprefix("<|im_start|>user\n") for turn in turns[3:-1]] == [
        "<tool_response>\nFine.\n</tool_response>",
        "<tool_response>\nError: [image omitted: this server reads only text]\n</tool_response>",
        "Note.",
        "Go on.",
    ]


def test_system_notes_after_twenty_results_never_lose_the_cache(server):
    messages, previous = [user(script(call(code="a")))], 0
    for index in range(20):
        reply = server.json(MESSAGES, {**BASE, "system": "Agent.", "messages": messages, "tools": MESSAGES_TOOLS})
        usage = reply["usage"]
        assert usage["cache_read_input_tokens"] >= previous
        previous = usage["input_tokens"] + usage["cache_read_input_tokens"]
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": "ok"}
        messages += [assistant(reply["content"]), user([result]), {"role": "system", "content": f"Note {index}."}]
