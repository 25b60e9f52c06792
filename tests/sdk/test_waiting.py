"""Queueing, heartbeats, disconnects, signals and faults."""

import json
import signal
import socket

import pytest
from harness import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    call,
    events,
    raw_script,
    script,
    scripted,
    user,
    wait_until,
)

# With no room to swap a request out, the next one has to wait.
SLOW = ("--step-micros", 20_000, "--speculation", "off", "--conversation-bytes", 0)


def occupy(server):
    """Starts an answer that does not end. Closing the connection frees the engine."""
    connection = server.send(CHAT, body_for(CHAT, "Noise."))
    wait_until(lambda: server.status()["running"])
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_prompt_and_the_retry_resumes(stream):
    with scripted("--chunk", 64, "--chunk-micros", 20_000) as server:
        request = body_for(CHAT, "word " * 2000 + script("Done."))
        connection = server.send(CHAT, {**request, "stream": stream})
        wait_until(lambda: server.status()["position"] > 200)
        connection.close()
        wait_until(lambda: server.metric("cancelled_requests_total") == 1)
        reached = server.status()["position"]
        server.chat([user(script("Between."))])
        reply = server.json(CHAT, request)
        assert 200 < reached == reply["usage"]["prompt_tokens_details"]["cached_tokens"] < 10_000
        assert reply["choices"][0]["message"]["content"] == "Done."


HEARTBEATS = {
    CHAT: lambda event: event["choices"][0]["delta"] == {} and not event["choices"][0]["finish_reason"],
    COMPLETIONS: lambda event: event["choices"][0]["text"] == "" and not event["choices"][0]["finish_reason"],
    RESPONSES: lambda event: event["type"] == "response.in_progress",
    MESSAGES: lambda event: event["type"] == "ping",
}


@pytest.mark.parametrize("route", HEARTBEATS)
def test_heartbeats_are_real_events_in_the_queue_and_in_a_prompt(route):
    with scripted("--heartbeat", 0.02, "--chunk-micros", 600_000_000) as server:
        for _ in ("running", "queued"):
            response = server.open(route, body_for(route, "word " * 50, stream=True))
            beats = filter(HEARTBEATS[route], events(response))
            assert all(next(beats) for _ in range(5))
        assert server.json(f"{MESSAGES}/count_tokens", body_for(MESSAGES, "Hi."))["input_tokens"] > 0


def test_a_slow_whole_reply_is_preceded_by_white_space():
    with scripted("--heartbeat", 0.01, *SLOW) as server:
        blocker = occupy(server)
        response = server.open(CHAT, body_for(CHAT, script("Late.")))
        assert response.read(3) == b"\n\n\n"
        blocker.close()
        assert json.load(response)["choices"][0]["message"]["content"] == "Late."


def test_a_long_argument_is_streamed(server):
    chunks = server.stream(CHAT, body_for(CHAT, script(call(code="line\n" * 2000)), tools=CHAT_TOOLS))
    pieces = [
        d["function"]["arguments"] for chunk in chunks for d in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert json.loads("".join(pieces)) == {"code": "line\n" * 2000} and max(map(len, pieces)) < 20


def test_a_full_queue_refuses_and_a_disconnect_makes_room():
    with scripted("--queue", 1, *SLOW) as server:
        blocker, waiting = occupy(server), server.send(CHAT, body_for(CHAT, "Noise."))
        wait_until(lambda: server.status()["waiting"] == 1)
        response = server.open(MESSAGES, body_for(MESSAGES, "Hi.", stream=True))
        assert (response.status, json.load(response)["error"]["type"]) == (429, "rate_limit_error")
        assert int(response.headers["retry-after"]) > 0
        waiting.close()
        wait_until(lambda: server.status()["waiting"] == 0)
        admitted = server.open(CHAT, body_for(CHAT, script("In."), stream=True))
        blocker.close()
        assert list(events(admitted))[-1]["choices"][0]["finish_reason"] == "stop"
        assert server.metric("requests_total") == 2


def test_a_client_that_stops_reading_does_not_hold_the_engine():
    with scripted("--client-timeout", 0.5, "--context", 4_000_000) as server, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", server.port))
        body = json.dumps(body_for(CHAT, "Noise.", stream=True))
        deaf.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("cancelled_requests_total") == 1)
        assert server.chat([user(script("Free."))])[0]["message"]["content"] == "Free."


def test_sigterm_drains_and_exits_with_0():
    with scripted("--drain", 100, *SLOW) as server:
        blocker, queued = occupy(server), server.open(CHAT, body_for(CHAT, script("Served."), stream=True))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.open("/health").status == 503)
        refused = server.open(CHAT, body_for(CHAT, "Hi."))
        assert refused.status == 503 and refused.headers["retry-after"]
        blocker.close()
        assert "".join(event["choices"][0]["delta"].get("content", "") for event in events(queued)) == "Served."
        assert server.process.wait(60) == 0


def test_the_drain_has_a_limit():
    with scripted("--drain", 0.1, *SLOW) as server:
        blocker = occupy(server)
        server.process.send_signal(signal.SIGTERM)
        assert (blocker.getresponse().status, server.process.wait(60)) == (503, 0)


def test_a_request_is_logged_before_its_work_ends():
    with scripted(*SLOW) as server:
        blocker = occupy(server)
        wait_until(lambda: f"{CHAT}: starting on a prompt of" in server.log)
        assert "generated" not in server.log
        blocker.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", HEARTBEATS)
def test_logits_that_are_not_finite_fail_one_request(route, stream):
    with scripted("--nan-at", 300) as server:
        request = body_for(route, "Noise.", max_tokens=400, seed=1)
        last = server.stream(route, request)[-1] if stream else server.json(route, request, status=500)
        error = last.get("response", last)["error"]
        assert error.get("type", error.get("code")) == ("api_error" if route == MESSAGES else "server_error")
        assert "position 301 are not finite" in error["message"]
        wait_until(lambda: "position 301 are not finite" in server.log)
        assert server.metric("non_finite_requests_total") == 1 and server.json("/health")
        server.json(route, request)
        assert server.metric("cached_tokens_total") == 0


def test_the_model_gets_idle_time_after_an_answer_and_a_fault_in_it_ends_the_process():
    with scripted("--idle-fault") as server:
        choice, _ = server.chat([user(script("Still whole."))])
        assert choice["message"]["content"] == "Still whole."
        assert server.process.wait(60) == 5
        wait_until(lambda: "lost while idle" in server.log)


@pytest.mark.parametrize(
    ("flags", "code", "cause"), [((), 5, "the scripted device was lost"), (("--file-fault",), 3, "scripted.pack: it")]
)
def test_a_fault_fails_every_open_request_and_the_process(flags, code, cause):
    with scripted(*SLOW, *flags) as server:
        blocker, doomed = occupy(server), []
        for route, stream in [(CHAT, False), (MESSAGES, False), (CHAT, True), (MESSAGES, True), (RESPONSES, True)]:
            # The shortest prompt goes first.
            text = "Later. " * 20 * len(doomed) + raw_script("a<|fault|>")
            doomed.append(server.send(route, body_for(route, text, stream=stream)))
            wait_until(lambda: server.status()["waiting"] == len(doomed))
        blocker.close()
        running, queued, chat, messages, responses = (connection.getresponse() for connection in doomed)
        assert (running.status, json.load(running)["error"]["type"]) == (500, "server_error")
        assert (queued.status, json.load(queued)["error"]["type"]) == (500, "api_error")
        assert list(events(chat))[-1]["error"]["type"] == "server_error"
        assert list(events(messages))[-1]["error"]["type"] == "api_error"
        assert list(events(responses))[-1]["response"]["error"]["code"] == "server_error"
        assert server.process.wait(60) == code and cause in server.log
