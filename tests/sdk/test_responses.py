"""The Responses API, as the SDK and Codex use it."""

import json

import openai
import pytest
from harness import EDIT, RECITE, RESPONSES, RESPONSES_TOOLS, call, script, spell, user, wait_until


def test_the_stream_helper_assembles_reasoning_text_and_a_call(server):
    request = {"model": "any", "input": script(f"On it.\n\n{call(code='a', line=2)}", "Hm."), "tools": RESPONSES_TOOLS}
    with server.openai.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert "".join(event.delta for event in events if event.type == "response.reasoning_text.delta") == "Hm."
    done = [event.item for event in events if event.type == "response.output_item.done"]
    whole = server.openai.responses.create(**request)
    for reasoning, message, made in (done, streamed.output, whole.output):
        assert (reasoning.content[0].text, message.content[0].text) == ("Hm.", "On it.")
        assert (made.name, json.loads(made.arguments)) == ("edit", {"code": "a", "line": 2})
    assert whole.usage.total_tokens == whole.usage.input_tokens + whole.usage.output_tokens
    assert whole.usage.input_tokens_details.cached_tokens > 0


def test_each_kind_of_tool_comes_back_in_its_own_shape(server):
    tools = [
        *RESPONSES_TOOLS,
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", **EDIT}]},
        {"type": "web_search"},
    ]
    calls = "\n".join([call(code="a"), call("apply_patch", input="*** Begin\n 1"), call("files.edit", code="7")])
    request = {"input": [user(script(calls))], "tools": tools}
    items = [event["item"] for event in server.stream(RESPONSES, request) if event["type"].endswith("item.done")]
    assert [(i["type"], i.get("namespace"), i["name"], i.get("arguments", i.get("input"))) for i in items] == [
        ("function_call", None, "edit", '{"code":"a"}'),
        ("custom_tool_call", None, "apply_patch", "*** Begin\n 1"),
        ("function_call", "files", "edit", '{"code":"7"}'),
    ]
    wait_until(lambda: "skipped a tool of type web_search" in server.log)

    outputs = [{"type": f"{i['type']}_output", "call_id": i["call_id"], "output": f"r{n}"} for n, i in enumerate(items)]
    history = [*request["input"], *items, *reversed(outputs), user(RECITE)]
    prompt = spell(server.openai.responses.create(model="any", input=history, tools=tools).output_text)
    assert f"{calls}<|im_end|>" in prompt and prompt.index("\nr0") < prompt.index("\nr1") < prompt.index("\nr2")


def test_sealed_reasoning_comes_back_into_the_prompt(server):
    first = [{"role": "developer", "content": "Be kind."}, user(script("Yes.", "Secret é."))]
    options = {"model": "any", "instructions": "Be brief.", "include": ["reasoning.encrypted_content"], "store": False}
    reasoning, message = server.openai.responses.create(input=first, **options).output
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    history = [*first, sealed, message.model_dump(), user(RECITE)]
    prompt = spell(server.openai.responses.create(input=history, **options).output_text)
    assert "Be brief.\n\nBe kind.<|im_end|>" in prompt and "<think>\nSecret é.\n</think>\n\nYes.<|im_end|>" in prompt


def test_compaction_keeps_the_cache(server):
    def send(kind, **more):
        metadata = {"x-codex-turn-metadata": json.dumps({"thread_id": "t1", "request_kind": kind})}
        return server.json(RESPONSES, {"client_metadata": metadata, **more})

    history = [user("Long. " * 200 + script("Yes."))]
    first = send("turn", input=history, tools=RESPONSES_TOOLS)
    summary = send("compaction", input=[*history, *first["output"], user(script(call()))], tools=[])
    assert summary["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]
    assert [item["type"] for item in summary["output"]] == ["message"]


def test_a_call_that_is_cut_off_is_never_done(server):
    request = {"input": script(call(code="x" * 200)), "tools": RESPONSES_TOOLS, "max_output_tokens": 80}
    events = server.stream(RESPONSES, request)
    assert "response.output_item.done" not in [event["type"] for event in events]
    assert events[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_stored_state_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        server.openai.responses.create(model="any", input="Hi.", previous_response_id="resp_1")
