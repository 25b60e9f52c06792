"""Several requests at once, and several answers to one."""

import re

import pytest
from harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for, script, scripted, user, wait_until

NOISE = {"messages": [user("Noise.")], "enable_thinking": False, "max_tokens": 40}


@pytest.mark.parametrize("sequences", [1, 4])
def test_a_short_request_does_not_wait_for_an_endless_one(sequences):
    with scripted("--sequences", sequences, "--step-micros", 2000, "--context", 500_000, "--no-loop-guard") as server:
        endless = server.send(CHAT, body_for(CHAT, "Noise."))
        wait_until(lambda: server.status()["pool_used"])
        assert server.chat([user(script("Between."))])[0]["message"]["content"] == "Between."
        status = server.status()
        assert (status["running"], status["waiting"], status["sequences"], status["pool"]) == (1, 0, sequences, 500_000)
        assert status["first_token_seconds"] > 0 and server.json("/props")["total_slots"] == sequences
        endless.close()
        wait_until(lambda: server.metric("requests_running") == server.metric("kv_pool_used_tokens") == 0)
        text = server.open("/metrics").read().decode()
        assert "# TYPE strata_time_to_first_token_seconds histogram" in text
        counts = [int(count) for count in re.findall(r'first_token_seconds_bucket\{le="\S+"\} (\d+)', text)]
        assert counts == sorted(counts) and server.metric('time_to_first_token_seconds_bucket{le="+Inf"}') == 2
        assert server.metric("time_to_first_token_seconds_count") == 2


@pytest.mark.parametrize("shape", [("--sequences", 2), ("--conversation-bytes", 0)])
def test_each_of_n_answers_is_that_of_the_next_seed(shape):
    with scripted(*shape) as server:
        whole = server.openai.chat.completions.create(
            model="any", n=3, seed=5, logprobs=True, messages=[], extra_body=NOISE
        )
        alone = [server.chat(**NOISE, seed=seed, logprobs=True) for seed in (5, 6, 7)]
        texts = [choice["message"]["content"] for choice, _ in alone]
        assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(texts))
        assert ["".join(each.token for each in choice.logprobs.content) for choice in whole.choices] == texts
        assert len(set(texts)) == 3
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (alone[0][1]["prompt_tokens"], 120)

        options = {"n": 3, "seed": 5, "stream_options": {"include_usage": True}, "extra_body": NOISE}
        *chunks, last = server.openai.chat.completions.create(model="any", messages=[], stream=True, **options)
        for index, text in enumerate(texts):
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
            assert "".join(choice.delta.content or "" for choice in own) == text
            assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
        assert (last.choices, last.usage.completion_tokens) == ([], 120)


def test_n_answers_read_their_prompt_once_and_each_follows_the_schema(server):
    before, prompt = server.metric("cached_tokens_total"), "word " * 200
    reply = server.json(COMPLETIONS, {"prompt": prompt, "n": 4, "echo": True, "guided_regex": "[a-m]{9}"})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert all(re.fullmatch(prompt + "[a-m]{9}", choice["text"]) for choice in reply["choices"])
    assert server.metric("cached_tokens_total") - before == 3 * (len(prompt) - 1)


def test_n_is_refused_past_its_limit_and_where_a_reply_has_no_choices(server):
    for route, n in [(CHAT, 0), (CHAT, 17), (COMPLETIONS, "2"), (RESPONSES, 2), (MESSAGES, 2)]:
        assert server.json(route, body_for(route, "Hi.", n=n, max_tokens=1), status=400)["error"]["message"][:2] == "n:"


def test_one_failed_answer_ends_the_others():
    with scripted("--sequences", 2, "--nan-at", 100, "--context", 500_000) as server:
        assert "not finite" in server.stream(CHAT, body_for(CHAT, "Noise.", n=2))[-1]["error"]["message"]
        wait_until(lambda: server.metric("cancelled_requests_total") == 1 and not server.status()["running"])
