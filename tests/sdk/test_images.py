"""Images through every API: on the tiny fixture with a random encoder, and on SmolVLM, which `scripts/test` fetches."""

import base64
import re
import select
import socket
import subprocess

import pexpect
import pytest
from harness import BINARIES, CHAT, MESSAGES, RESPONSES, ROOT, Server, assistant, user

FOLDER = ROOT / "tests" / "fixtures" / "vision"
SMOLVLM = ROOT / "models" / "SmolVLM-256M-Instruct-Q8_0.gguf"
# wide.png has 72 tokens, and each of the small images 70. Two markers go round them.
WIDE, SMALL = 74, 72


def encoded(name):
    return base64.b64encode((FOLDER / name).read_bytes()).decode()


def url_of(name):
    """Its media type is wrong for most."""
    return f"data:image/jpeg;base64,{encoded(name)}"


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def source(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def seeing(seeing_plan):
    with Server("strata-run", seeing_plan, "--serve", "--threads", 1, "--temperature", 0) as server:
        yield server


def ask(server, *messages):
    """The first token's log-probability, and the prompt's tokens in all and cached."""
    choice, usage = server.chat(list(messages), max_tokens=3, logprobs=True, enable_thinking=False)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return choice["logprobs"]["content"][0]["logprob"], usage["prompt_tokens"], cached


def test_every_api_counts_an_image_from_a_user_or_a_tool(seeing):
    call = {"name": "look", "arguments": "{}"}

    def counts(shown):
        chat, message = [image_url(url_of("wide.png"))] * shown, [source(encoded("wide.png"))] * shown
        inputs = [{"type": "input_image", "image_url": url_of("wide.png")}] * shown
        called = assistant("", tool_calls=[{"id": "a", "type": "function", "function": call}])
        chats = [user([*chat, text("a")]), called, {"role": "tool", "tool_call_id": "a", "content": chat}]
        output = {"type": "function_call_output", "call_id": "a", "output": inputs}
        items = [user([*inputs, text("a")]), {"type": "function_call", "call_id": "a", **call}, output]
        used = assistant([{"type": "tool_use", "id": "a", "name": "look", "input": {}}])
        result = user([{"type": "tool_result", "tool_use_id": "a", "content": message}])
        messages = {"model": "any", "messages": [user([*message, text("a")]), used, result]}
        usage = seeing.anthropic.messages.create(**messages, max_tokens=1).usage
        return [
            seeing.openai.chat.completions.create(model="any", messages=chats, max_tokens=1).usage.prompt_tokens,
            seeing.openai.responses.create(model="any", input=items, max_output_tokens=1).usage.input_tokens,
            usage.input_tokens + (usage.cache_read_input_tokens or 0),
            seeing.anthropic.messages.count_tokens(**messages).input_tokens,
        ]

    assert counts(1) == [count + 2 * WIDE for count in counts(0)]
    assert seeing.json("/props")["modalities"]["vision"] is True


def test_the_prefix_cache_tells_images_apart_by_their_content(seeing, seeing_plan):
    first, other = (user([image_url(url_of(f"kinds/{name}")), text("Well?")]) for name in ("colour.png", "grey.jpg"))
    logprob, tokens, _ = ask(seeing, first)
    assert ask(seeing, first, assistant("Yes."), user("And?"))[2] > SMALL
    other_logprob, other_tokens, cached = ask(seeing, other)
    assert other_tokens == tokens and cached < 8 and abs(other_logprob - logprob) > 1e-3
    with Server("strata-run", seeing_plan, "--serve", "--threads", 1, "--temperature", 0) as fresh:
        assert ask(fresh, other)[0] == pytest.approx(other_logprob, abs=1e-3)


def test_the_image_token_in_a_message_stays_text(seeing):
    plain = ask(seeing, user("<|image_pad|>"))[1]
    assert ask(seeing, user([image_url(url_of("wide.png")), text("<|image_pad|>")]))[1] == plain + WIDE


@pytest.mark.parametrize(
    ("route", "parts", "words"),
    [
        (CHAT, [image_url("file:///no/such/image.png")], "only inline"),
        (CHAT, [image_url("data:image/svg+xml,<svg/>")], "must hold base64"),
        (CHAT, [image_url("data:image/png;base64,??")], "not base64"),
        (
            CHAT,
            [text("a"), image_url(url_of("wide.png")[:2003])],
            "content[1].image_url.url: the image is a damaged PNG",
        ),
        (CHAT, [image_url(url_of("kinds/colour.png"))] * 101, "100 images at most"),
        (RESPONSES, [{"type": "input_image", "file_id": "file-1"}], "only inline"),
        (MESSAGES, [source(base64.b64encode(b"%PDF-1.7").decode())], "a PDF file"),
        (MESSAGES, [{"type": "image", "source": {}}], "of the type base64"),
    ],
)
def test_a_bad_image_fails_its_own_request_with_the_cause(seeing, route, parts, words):
    body = {"input" if route == RESPONSES else "messages": [user(parts)], "max_tokens": 1}
    assert words in seeing.json(route, body, status=400)["error"]["message"]
    assert ask(seeing, user("Hello."))


def test_an_address_is_never_opened(seeing):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for route, part in [
            (CHAT, image_url(url)),
            (MESSAGES, {"type": "image", "source": {"type": "url", "url": url}}),
        ]:
            assert "only inline" in seeing.json(route, {"messages": [user([part])]}, status=400)["error"]["message"]
        assert select.select([listener], [], [], 0)[0] == []


def test_the_terminal_takes_images(seeing_plan):
    command = [BINARIES / "strata-run", seeing_plan, "--threads", "1", "--max-tokens", "2", "--temperature", "0"]

    def prompt_tokens(output):
        return int(re.search(r"\[(\d+) prompt tokens", output)[1])

    def asked(*more):
        return prompt_tokens(subprocess.run([*command, "--prompt", "a", *more], capture_output=True, text=True).stderr)

    assert asked("--image", FOLDER / "wide.png") == asked() + WIDE
    with pexpect.spawn(str(command[0]), list(map(str, command[1:])), encoding="utf-8", codec_errors="replace") as chat:
        chat.expect("Type a message")
        chat.sendline(f"/image '{FOLDER / 'wide.png'}'")
        chat.expect("It goes with the next message")
        chat.sendline("a")
        chat.expect(r"\[(\d+) prompt tokens")
        assert int(chat.match[1]) == asked() + WIDE


def test_smolvlm_reads_a_word_through_both_sdks(tmp_path):
    """One tile is enough for that."""
    encoder = ["--vision", SMOLVLM.with_name("mmproj-SmolVLM-256M-Instruct-F16.gguf"), "--image-tokens", "64"]
    target = ["--gpu", "none", "--ctx", "512", "-o", tmp_path / "plan.sp"]
    subprocess.run([BINARIES / "stratac", "build", SMOLVLM, *encoder, *target], check=True)
    question, request = text("What is written in this image?"), {"model": "any", "max_tokens": 8}
    with Server("strata-run", tmp_path / "plan.sp", "--serve", "--temperature", 0) as server:
        chat = server.openai.chat.completions.create(
            **request, messages=[user([image_url(url_of("word.png")), question])]
        )
        reply = server.anthropic.messages.create(**request, messages=[user([source(encoded("word.png")), question])])
    assert "GLACIER" in chat.choices[0].message.content and "GLACIER" in reply.content[0].text
