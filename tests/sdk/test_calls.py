"""Tool calls that are damaged, demanded or held to a schema, in each form that a template may write."""

import datetime
import json
import uuid
from typing import Literal

import pydantic
import pytest
from harness import CHAT, MESSAGES, RESPONSES, assistant, body_for, call, raw_script, script, scripted, user, wait_until

STRING = {"type": "string"}
WRITE = {"type": "object", "properties": {"path": STRING, "text": STRING}, "required": ["path", "text"]}
INTACT = call("write", path="a", text="b")

TURNS = "{{ tools|default([])|tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
TURNS += "{% for c in m.tool_calls|default([]) %}{% set f = c.function %}CALL{% endfor %}<|im_end|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "json in tags": TURNS.replace("CALL", "<tool_call>\n{{ f|tojson }}\n</tool_call>"),
    "json list": TURNS.replace("CALL", "<|tool_call|>{{ [f]|tojson }}"),
    "bare json": TURNS.replace("CALL", "{{ {'name': f.name, 'parameters': f.arguments}|tojson }}"),
}


def tools(parameters=WRITE, name="write", **more):
    return [{"type": "function", "function": {"name": name, "parameters": parameters, **more}}]


def made(choice):
    functions = [entry["function"] for entry in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.fixture(scope="module", params=["tags", *TEMPLATES])
def any_form(request):
    template = ("--template", TEMPLATES[request.param]) if request.param in TEMPLATES else ()
    with scripted(*template, "--draft-accuracy", 0.9, "--step-micros", 300) as running:
        yield running


@pytest.mark.parametrize(
    "said",
    [
        INTACT.removeprefix("<tool_call>\n"),
        INTACT.replace("</parameter>\n", "", 1),
        INTACT.replace("</function>", "<parameter=\nx\n</parameter>\n</function>"),
    ],
)
def test_a_damaged_call_is_repaired_and_counted_in_every_api(server, said):
    before, arguments = server.metric("repaired_calls_total"), {"path": "a", "text": "b"}
    choice, _ = server.chat([user(script(said))], tools=tools())
    assert (made(choice), choice["message"]["content"]) == ([("write", arguments)], None)
    assert choice["finish_reason"] == "tool_calls"
    with server.anthropic.messages.stream(
        **body_for(MESSAGES, script(said), max_tokens=999, tools=[{"name": "write", "input_schema": WRITE}])
    ) as stream:
        message = stream.get_final_message()
    assert ([block.input for block in message.content], message.stop_reason) == ([arguments], "tool_use")
    request = body_for(RESPONSES, script(said), tools=[{"type": "function", "name": "write", "parameters": WRITE}])
    assert [json.loads(item["arguments"]) for item in server.json(RESPONSES, request)["output"]] == [arguments]
    assert server.metric("repaired_calls_total") == before + 3


def test_repairs_can_be_turned_off():
    with scripted("--no-repair") as server:
        said = INTACT.removeprefix("<tool_call>\n")
        assert server.chat([user(script(said))], tools=tools())[0]["message"]["content"] == said


def test_quoted_tags_stay_in_a_value_and_an_end_token_is_never_length(server):
    for strict in (False, True):
        said = script(call("write", path="a", text="use </parameter> here"))
        choice, _ = server.chat([user(said)], tools=tools(strict=strict))
        assert made(choice) == [("write", {"path": "a", "text": "use </parameter> here"})]
    assert server.chat([user(script(INTACT[:50]))], tools=tools())[0]["finish_reason"] == "stop"


def test_llamas_bare_json_is_a_call_only_under_its_template(server):
    said = '{"name": "write", "parameters": {"path": "a", "text": "b"}}'
    with scripted("--template", TEMPLATES["bare json"]) as llama:
        choice, _ = llama.chat([user(script(said))], tools=tools())
        assert (made(choice), choice["finish_reason"]) == ([("write", {"path": "a", "text": "b"})], "tool_calls")
        assert llama.metric("repaired_calls_total") == 0
    assert server.chat([user(script(said))], tools=tools())[0]["message"]["content"] == said


def test_a_form_that_cannot_be_read_gets_a_warning():
    with scripted("--template", TURNS.replace("CALL", "[CALL]{{ f.name }}{{ f.arguments|tojson }}")) as server:
        wait_until(lambda: "warning: the chat template writes tool calls in a form" in server.log)
        assert not server.json("/props")["chat_template_caps"]["supports_tool_calls"]


class Place(pydantic.BaseModel, extra="forbid"):
    line: int = pydantic.Field(ge=1, le=99)
    marks: list[Literal["x", "y"]] = pydantic.Field(max_length=2)


class Note(pydantic.BaseModel, extra="forbid"):
    kind: Literal["todo", "", "done"]
    title: str = pydantic.Field(min_length=2, max_length=6)
    code: str = pydantic.Field(pattern=r"^[A-C]/\d{2}$")
    place: Place
    urgent: bool
    due: datetime.date | None
    key: uuid.UUID | None = None
    size: int | None = pydantic.Field(None, ge=0, le=9)


def test_a_demanded_call_of_noise_fits_its_schema(any_form):
    offered = [*tools(), *tools(Note.model_json_schema(), "note")]
    for seed in range(6):
        choice = {"type": "function", "function": {"name": "note"}}
        options = {"tools": offered, "tool_choice": choice, "seed": seed, "reasoning_effort": "none"}
        reply, _ = any_form.chat([user("Noise.")], **options)
        ((name, arguments),) = made(reply)
        assert (name, reply["finish_reason"]) == ("note", "tool_calls")
        Note.model_validate_json(json.dumps(arguments), strict=True)
    assert any_form.metric("accepted_tokens_total") > 0


@pytest.mark.parametrize("opening", ["<tool_call>\n", ""])
def test_a_strict_call_is_held_to_its_schema_even_if_its_opening_is_repaired(server, opening):
    said = "So.\n\n" + call("place", line="many", marks="z").replace("<tool_call>\n", opening)
    offered = [*tools(), *tools(Place.model_json_schema(), "place", strict=True)]
    for text in (script(said), raw_script(said)) if opening else (script(said),):
        ((name, arguments),) = made(server.chat([user(text)], tools=offered, seed=1)[0])
        assert name == "place" and Place.model_validate(arguments, strict=True)


def test_a_strict_call_in_json_is_held_too():
    with scripted("--template", TEMPLATES["bare json"]) as server:
        said = '{"name": "place", "parameters": {"line": "many"}}'
        choice, _ = server.chat([user(script(said))], tools=tools(Place.model_json_schema(), "place", strict=True))
        assert Place.model_validate(made(choice)[0][1], strict=True)


def test_a_valid_call_passes_its_grammar_unchanged_in_any_order(server):
    parameters = {"properties": {"n": {"type": "number"}, **WRITE["properties"], "any": {}}, "required": ["path"]}
    said = call("write", text="<think>é\n", n=1.5, path="") + "\n" + call("write", path="b")
    for more in ({"tool_choice": "required", "tools": tools(parameters)}, {"tools": tools(parameters, strict=True)}):
        first, second = made(server.chat([user(script(said, "Hm."))], **more)[0])
        assert (first[1], second[1]) == ({"text": "<think>é\n", "n": 1.5, "path": ""}, {"path": "b"})


def test_a_strict_schema_that_cannot_be_enforced_is_refused(server):
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    error = server.json(CHAT, body_for(CHAT, "Hi.", tools=tools(parameters, strict=True)), status=400)["error"]
    assert "write" in error["message"] and "uniqueItems" in error["message"]
    choice, _ = server.chat([user(script(call("write", tags="[1]")))], tools=tools(parameters), tool_choice="required")
    assert made(choice) == [("write", {"tags": [1]})]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called_and_the_prompt_stays(server, mode):
    offered, text = [*tools(), *tools({"properties": {}}, "look")], script(INTACT)
    _, plain = server.chat([user(text)], tools=offered)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": offered[1:]}}
    reply, usage = server.chat([user(text)], tools=offered, tool_choice=choice)
    assert [name for name, _ in made(reply)] == ["look"] and usage["prompt_tokens"] == plain["prompt_tokens"]
    flat = [{"type": "function", **tool["function"]} for tool in offered]
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "look"}]}
    output = server.json(RESPONSES, {"input": text, "tools": flat, "tool_choice": choice})["output"]
    assert [item["name"] for item in output if item["type"] == "function_call"] == ["look"]


def test_a_deferred_tool_is_described_where_it_is_found(server):
    def send(messages, offered):
        return server.json(MESSAGES, {"system": "An agent.", "messages": messages, "tools": offered})

    search, write = {"name": "search"}, {"name": "write", "input_schema": WRITE, "defer_loading": True}
    history = [user(script(call("search", query="write")))]
    first = send(history, [search])
    found = [{"type": "tool_reference", "tool_name": "write"}]
    result = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": found}
    history += [assistant(first["content"]), user([result, {"type": "text", "text": script(call("write", path="1"))}])]
    second = send(history, [search, write])
    usage = first["usage"]
    assert second["usage"]["cache_read_input_tokens"] >= usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert second["content"][0]["input"] == {"path": "1"}
    recited = send([*history, user("[[]]")], [search, write])["content"][0]["text"]
    prompt = bytes(token for token in json.loads(recited) if token < 256).decode()
    assert prompt.count('"required"') == 1 and prompt.index("<function=search>") < prompt.index('"required"')


def test_codexs_tool_search_keeps_the_cache(server):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
    history = [user(script(call("tool_search", query="write")))]
    with server.openai.responses.stream(model="any", input=history, tools=[search]) as stream:
        first = stream.get_final_response()
    (item,) = first.output
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "write"})
    write = {"type": "function", "name": "write", "parameters": WRITE, "defer_loading": True}
    found = [{"type": "namespace", "name": "files", "tools": [write]}]
    history += [item.model_dump(), {"type": "tool_search_output", "call_id": item.call_id, "tools": found}]
    second = server.json(
        RESPONSES, {"input": [*history, user(script(call("files.write", path="1")))], "tools": [search]}
    )
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first.usage.total_tokens - 1
    assert [(i["namespace"], i["name"], i["arguments"]) for i in second["output"]] == [
        ("files", "write", '{"path":"1"}')
    ]
    recited = server.openai.responses.create(model="any", input=[*history, user("[[]]")], tools=[search]).output_text
    prompt = bytes(token for token in json.loads(recited) if token < 256).decode()
    assert prompt.index("Finds tools.") < prompt.index("<function=tool_search>") < prompt.index('"files.write"')
