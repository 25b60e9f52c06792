"""Fields of vLLM, llama.cpp and OpenAI's older API, llama.cpp's routes, and answers that must end."""

import json
import re

import anthropic
import openai
import pytest
from harness import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    MESSAGES,
    RECITE,
    RESPONSES,
    SPECIALS,
    TURN_START,
    assistant,
    body_for,
    call,
    raw_script,
    script,
    scripted,
    spell,
    user,
    wait_until,
)

ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


def text_of(server, route, prompt="Noise.", **more):
    reply = server.json(route, body_for(route, prompt, **{"reasoning_effort": "none", "max_tokens": 400, **more}))
    if route == RESPONSES:
        return reply["output"][0]["content"][0]["text"]
    if route == MESSAGES:
        return reply["content"][0]["text"]
    return reply["choices"][0]["text"] if route == COMPLETIONS else reply["choices"][0]["message"]["content"]


def prompt_of(server, messages, **more):
    return server.json("/apply-template", {"messages": messages, **more})["prompt"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_format_is_enforced_under_every_name(server, route):
    for more in [
        {"guided_json": FLAG},
        {"guided_json": json.dumps(FLAG)},
        {"json_schema": FLAG},
        {"structured_outputs": {"json": FLAG}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": FLAG}}},
    ]:
        assert json.loads(text_of(server, route, **more)) in ({"on": True}, {"on": False})
    assert re.fullmatch(r"\d{3}/x", text_of(server, route, guided_regex=r"[0-9]{3}/x"))
    assert text_of(server, route, structured_outputs={"choice": ["Yes", 'N"o']}) in ("Yes", 'N"o')
    both = body_for(route, "Hi.", guided_json=FLAG, guided_regex="a")
    assert "another format" in server.json(route, both, status=400)["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_would_change_the_answer_is_refused_by_name_unless_it_does_nothing(server, route):
    fields = {
        "grammar": ('root ::= "a"', ""),
        "guided_grammar": ("start: /a/", None),
        "functions": ([{"name": "f"}], []),
        "mirostat": (2, 0),
        "typical_p": (0.9, 1.0),
        "dry_multiplier": (0.8, 0.0),
        "use_beam_search": (True, False),
        "bad_words": (["a"], []),
        "allowed_token_ids": ([1], None),
        "truncate_prompt_tokens": (5, None),
        "prompt_logprobs": (0, None),
        "modalities": (["audio"], ["text"]),
        "chat_template": ("{{ 1 }}", None),
        "samplers": (["top_p", "temperature"], ["dry", "temperature", "top_p"]),
        "best_of": (2, 1),
    }
    base = {"max_tokens": 1, "top_p": 0.9, "temperature": 0.5}
    for name, (changing, _) in fields.items():
        error = server.json(route, body_for(route, "Hi.", **base, **{name: changing}), status=400)["error"]
        assert error["message"].startswith(f"{name}: ")
    server.json(route, body_for(route, "Hi.", **base, **{name: neutral for name, (_, neutral) in fields.items()}))


def test_other_engines_settings_are_honoured(server):
    assert text_of(server, CHAT, script("one, two"), stop_token_ids=[ord(",")]) == "one"
    assert text_of(server, CHAT, script("one, two"), stop=",", include_stop_str_in_output=True) == "one,"
    assert len(text_of(server, CHAT, script("one"), min_tokens=9, logit_bias=[["z", 30], [98, False]])) == 9
    assert len(text_of(server, COMPLETIONS, max_tokens=None, n_predict=7)) == 7
    marked = raw_script("a<|im_start|>b")
    assert text_of(server, COMPLETIONS, marked) == "ab"
    assert text_of(server, COMPLETIONS, marked, skip_special_tokens=False) == "a<|im_start|>b"
    greedy = {"temperature": 0, "presence_penalty": 100, "max_tokens": 20, "logit_bias": {"33": 100}}
    assert text_of(server, COMPLETIONS, **greedy).count("!") == 1
    assert text_of(server, COMPLETIONS, **greedy, repeat_last_n=3)[::4] == "!" * 5


def test_minus_one_is_a_random_seed_and_no_limit():
    with scripted("--seed", 1, "--max-tokens", 5, "--context", 300) as server:
        assert len({text_of(server, CHAT, seed=-1, max_tokens=30) for _ in range(4)}) == 4
        for route in ROUTES:
            assert len(text_of(server, route, max_tokens=-1)) > 200
        reply = server.json(MESSAGES, body_for(MESSAGES, "Noise.", max_tokens=999))
        assert reply["stop_reason"] == "model_context_window_exceeded"


def test_a_last_message_goes_on_when_asked(server):
    messages, more = [user(script("One, two, three.")), assistant("One, two,")], {"add_generation_prompt": False}
    assert server.chat(messages, continue_final_message=True, **more)[0]["message"]["content"] == " three."
    assert prompt_of(server, messages, continue_final_message=True).endswith("</think>\n\nOne, two,")
    assert prompt_of(server, messages, **more).endswith("One, two,<|im_end|>\n")
    thinking = [user(script("Done.", "First this.")), assistant("", reasoning_content="First")]
    message = server.chat(thinking, continue_final_message=True)[0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" this.", "Done.")
    begun = [user("Noise."), assistant('{"on": t')]
    assert server.chat(begun, continue_final_message=True, guided_json=FLAG)[0]["message"]["content"][:3] == "rue"
    for wrong in ({"messages": messages, "add_generation_prompt": True}, {"messages": messages[:1]}):
        server.json(CHAT, {**wrong, "continue_final_message": True}, status=400)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_stop_string_may_be_a_control_token_or_hold_one(server, route):
    said = (raw_script if route == COMPLETIONS else script)("a<|im_start|>b<|im_start|>user c")
    assert text_of(server, route, said, stop=["<|im_start|>"]) == "a"
    assert text_of(server, route, said, stop=["<|im_start|>user"]) == "ab"
    assert text_of(server, route, said, stop=["<|im_start|>system", "start", "<"]) == "abuser c"
    choice, _ = server.chat([user(script("No.", "Hm<|im_start|>more"))], stop=["<|im_start|>"])
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("Hm", "stop")


PAST_CALLS = [{"id": name, "function": {"name": "edit", "arguments": "{}"}} for name in "ab"]
RESULTS = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in "ab"]
FUSSY = """{% for m in messages if m.role != 'tool' and not m.tool_calls %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}
{% if m.tool_calls and m.tool_calls|length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}{% endfor %}"""


@pytest.mark.parametrize("template", [(), ("--template", FUSSY)])
def test_a_history_that_the_api_allows_is_never_refused_by_the_template(template):
    system = {"role": "system", "content": "Rules."}
    with scripted(*template) as server:
        for messages in [
            [system],
            [{"role": "system", "content": ""}],
            [assistant("Hello.")],
            [system, assistant("Hello."), assistant("Anyone?"), user("Yes."), user("Here."), system],
            [user("Go."), assistant(None, tool_calls=PAST_CALLS), *RESULTS],
            [system, assistant(None, tool_calls=PAST_CALLS), *RESULTS],
        ]:
            prompt = prompt_of(server, messages)
            assert all(message["content"] in prompt for message in messages if message["content"])
            server.chat(messages, max_tokens=1)
        server.json(RESPONSES, {"instructions": "Rules.", "max_output_tokens": 1})


def test_a_schema_that_is_not_strict_loses_only_what_cannot_be_enforced(server):
    properties = {
        "map": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "set": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 1, "maxItems": 1},
        "mail": {"type": "string", "format": "cuid", "pattern": r"^(?!\.)\w+$", "maxLength": 3},
        "pet": {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "not": {"const": "c"}},
    }
    schema = {**FLAG, "properties": properties, "required": [*properties], "$defs": {k: {"const": k} for k in "ab"}}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": False}}
    answer = json.loads(text_of(server, CHAT, response_format=form))
    assert answer["map"] == {} and answer["set"] in ([1], [2]) and len(answer["mail"]) <= 3 and answer["pet"] in "ab"
    wait_until(lambda: "`uniqueItems` is not enforced" in server.log)
    form["json_schema"]["strict"] = True
    assert "uniqueItems" in server.json(CHAT, body_for(CHAT, "", response_format=form), status=400)["error"]["message"]


def test_a_template_cannot_complete_a_name_into_a_control_token(server):
    def specials(name):
        made = {"function": {"name": name, "arguments": json.dumps({name: 1})}}
        recited = server.chat([user("Go."), assistant(None, tool_calls=[made]), user(RECITE)])[0]["message"]["content"]
        assert f"<function={name}>" in spell(recited)
        return [token for token in json.loads(recited) if token >= TURN_START]

    assert all(specials(special[:-1]) == specials("edit") for special in SPECIALS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replies_pass_the_sdks_strict_validation(server):
    options = {"api_key": "none", "_strict_response_validation": True}
    client = openai.OpenAI(base_url=f"{server.url}/v1", **options)
    assert client.responses.create(model="any", input=script("Yes.", "Hm.")).output_text == "Yes."
    assert client.chat.completions.create(model="any", messages=[user(script("a" * 300))]).choices[0].finish_reason
    assert anthropic.Anthropic(base_url=server.url, **options).models.list().data[0].lifecycle == "active"


def test_llama_cpps_routes(server):
    props = server.json("/props")
    assert props["default_generation_settings"]["n_ctx"] == 32768 and "<tool_call>" in props["chat_template"]
    assert props["chat_template_caps"]["supports_tool_calls"] and props["modalities"]["vision"] is False
    text = "é<|im_start|>"
    tokens = server.json("/tokenize", {"content": text})["tokens"]
    assert tokens == [0xC3, 0xA9, TURN_START] and server.json("/detokenize", {"tokens": tokens}) == {"content": text}
    assert server.json("/tokenize", {"content": text, "parse_special": False})["tokens"] == list(text.encode())
    pieces = server.json("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    assert pieces[1:] == [{"id": 0xA9, "piece": [0xA9]}, {"id": TURN_START, "piece": "<|im_start|>"}]
    server.json("/detokenize", {"tokens": [9999]}, status=400)
    recited = server.chat([user(RECITE)], tools=CHAT_TOOLS)[0]["message"]["content"]
    assert prompt_of(server, [user(RECITE)], tools=CHAT_TOOLS) == spell(recited) + "\n"


@pytest.mark.parametrize("route", ROUTES)
def test_timings_and_progress(server, route):
    request = body_for(route, f"{route} " * 200, max_tokens=5)
    events = server.stream(route, {**request, "return_progress": True})
    steps = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    done = [step["processed"] for step in steps]
    assert len(done) > 4 and done == sorted(set(done)) and (done[0], done[-1]) == (steps[0]["cache"], steps[0]["total"])
    (streamed,) = [timings for event in events if (timings := event.get("response", event).get("timings"))]
    for timings in (streamed, server.json(route, request)["timings"]):
        assert (timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (done[-1], 5)
        assert timings["prompt_ms"] > 0 and timings["predicted_per_second"] > 0
    assert not any("prompt_progress" in event for event in server.stream(route, request))


@pytest.mark.parametrize(("cycle", "length"), [("!", 256), ("ab", 512), ("Wait, let me count again. ", 512)])
def test_a_repetition_is_stopped(server, cycle, length):
    before, messages = server.metric("repetition_stops_total"), [user(script(cycle * (900 // len(cycle))))]
    choice, usage = server.chat(messages, reasoning_effort="none")
    assert (choice["finish_reason"], choice["stop_reason"], usage["completion_tokens"]) == (
        "length",
        "repetition",
        length,
    )
    assert server.metric("repetition_stops_total") == before + 1
    wait_until(lambda: "stopped for repetition" in server.log)
    for off in ({"loop_guard": False}, {"ignore_eos": True}):
        assert server.chat(messages, reasoning_effort="none", max_tokens=800, **off)[1]["completion_tokens"] == 800


def test_a_call_may_repeat_itself_for_longer(server):
    for code, finish in [("0, " * 1000, "tool_calls"), ("!" * 2000, "length")]:
        assert server.chat([user(script(call(code=code)))], tools=CHAT_TOOLS)[0]["finish_reason"] == finish


def test_reasoning_leaves_a_quarter_of_the_limit_to_the_answer(server):
    def answer(server, **more):
        thought = " ".join(map(str, range(200)))
        return server.chat([user(script("x" * 99, thought))], max_tokens=200, **more)[0]["message"]["content"]

    assert answer(server) == "x" * 50
    assert answer(server, answer_reserve=False) == answer(server, ignore_eos=True) == ""
    with scripted("--no-answer-reserve", "--no-loop-guard") as plain:
        assert answer(plain) == "" and plain.chat([user(script("!" * 300))])[0]["finish_reason"] == "stop"
