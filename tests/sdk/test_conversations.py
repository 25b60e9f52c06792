"""What goes into the prompt, and what the cache saves."""

import json

import pytest
from harness import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    MESSAGES,
    RECITE,
    RESPONSES,
    SPECIALS,
    THINK,
    TURN_START,
    assistant,
    body_for,
    call,
    script,
    scripted,
    spell,
    user,
    wait_until,
)


def recite(server, messages, **more):
    return server.chat(messages, **more)[0]["message"]["content"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_follow_up_an_edit_and_a_retry_read_only_what_is_new(server):
    first = [{"role": "system", "content": "Rules. " * 300}, user("word " * 2600 + script("Yes.", "Hm."))]
    choice, usage = server.chat(first)
    known = usage["total_tokens"] - 1
    assert usage["prompt_tokens"] > 15_000 and cached(usage) == 0
    for question in ("And then?", "And why?"):
        server.chat([user(script("A title"))])
        assert cached(server.chat([*first, choice["message"], user(question)])[1]) == known
    assert cached(server.chat(first)[1]) > usage["prompt_tokens"] - 20
    assert cached(server.chat([first[0], user(script("Another start."))])[1]) > 2100


def test_history_without_its_reasoning_resumes_before_that_answer(server):
    first = [user("other " * 100 + script("Yes.", "Dropped later."))]
    choice, usage = server.chat(first)
    _, second = server.chat([*first, assistant(choice["message"]["content"]), user("More.")])
    assert usage["prompt_tokens"] - 20 < cached(second) < usage["prompt_tokens"]
    wait_until(lambda: f"(diverged at {usage['prompt_tokens']})" in server.log)
    assert "other" not in server.log and "Dropped" not in server.log


@pytest.mark.parametrize("speculation", ["auto", "off"])
@pytest.mark.parametrize("room", [0, 1 << 20])
def test_rejected_drafts_leave_no_trace_in_a_snapshot(speculation, room):
    arguments = ["--speculation", speculation, "--conversation-bytes", room, "--draft-accuracy", 0.7]
    with scripted(*arguments, "--step-micros", 2000) as server:
        first = [user(script("A long enough answer. " * 5, "Hm."))]
        choice, _ = server.chat(first, tools=CHAT_TOOLS)
        server.chat([user(script("Between."))])
        choice, usage = server.chat([*first, choice["message"], user(script(call(code="a")))], tools=CHAT_TOOLS)
        assert choice["message"]["tool_calls"][0]["function"] == {"name": "edit", "arguments": '{"code":"a"}'}
        assert (cached(usage) > 0) == (room > 0)
        assert (server.metric("drafted_tokens_total") > server.metric("accepted_tokens_total")) == (
            speculation == "auto"
        )


def test_effort_is_mapped_to_what_the_template_knows(server):
    for effort, level in [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), (None, "xhigh")]:
        assert f"Effort: {level}<" in spell(recite(server, [user(RECITE)], reasoning_effort=effort))
    off = [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ]
    for more in off:
        assert spell(recite(server, [user(RECITE)], **more)).startswith("<|im_start|>user")
    error = server.json(CHAT, {"messages": [user("Hi.")], "reasoning_effort": "banana"}, status=400)["error"]
    assert "low, medium, high" in error["message"]
    with scripted("--high-effort", "low") as lowered:
        assert "Effort: low" in spell(recite(lowered, [user(RECITE)], reasoning_effort="high"))


def test_empty_turns_are_left_out_and_inline_reasoning_is_moved(server):
    messages = [
        user("a"),
        assistant(""),
        assistant(None),
        user("b"),
        assistant("<think>Hm.</think>\n\nc"),
        user(RECITE),
    ]
    prompt = spell(recite(server, messages))
    assert prompt.count("<|im_start|>assistant") == 2 and "assistant\n<think>\nHm.\n</think>\n\nc<|im_end|>" in prompt


def test_quoted_tags_stay_text(server):
    quoted = "".join(SPECIALS)
    tools = [{"type": "function", "function": {"name": "edit", "description": quoted}}]
    recited = recite(server, [user([{"type": "text", "text": quoted + RECITE}])], tools=tools)
    specials = [token for token in json.loads(recited) if token >= TURN_START]
    assert specials == [TURN_START, TURN_START + 1] * 2 + [TURN_START, THINK] and spell(recited).count(quoted) == 2


def test_a_lone_surrogate_is_replaced(server):
    assert "a\ufffdb🦙\\ud83d\ufffd" in spell(recite(server, [user("a\ud83db🦙\\ud83d\udc00" + RECITE)]))


def test_a_template_exception_is_the_clients_fault(server):
    request = body_for(CHAT, "Hi.", chat_template_kwargs={"objection": "no tea"})
    assert "no tea" in server.json(CHAT, request, status=400)["error"]["message"]


def test_overflow_is_reported_as_each_client_expects_and_limits_are_clamped():
    with scripted("--context", 256) as server:
        for route in (CHAT, COMPLETIONS, RESPONSES):
            error = server.json(route, body_for(route, "x" * 300), status=400)["error"]
            assert (
                error["code"] == "context_length_exceeded"
                and "maximum context length is 256 tokens" in error["message"]
            )
        reply = server.json(MESSAGES, body_for(MESSAGES, "x" * 300, stream=True), status=400)
        count = server.json(f"{MESSAGES}/count_tokens", body_for(MESSAGES, "x" * 300))["input_tokens"]
        message = f"prompt is too long: {count} tokens > 255 maximum"
        assert reply == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        last = server.stream(RESPONSES, body_for(RESPONSES, "x" * 300))[-1]
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
        choice, usage = server.chat([user("Noise.")], max_tokens=10**12)
        assert (choice["finish_reason"], usage["total_tokens"]) == ("length", 256)
