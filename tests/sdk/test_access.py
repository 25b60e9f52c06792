"""Keys, Host and Origin, and the limits on what a client may send."""

import json
import subprocess

import anthropic
import pytest
from harness import BINARIES, CHAT, MESSAGES, body_for, script, scripted, user, wait_until


def status(server, path="/v1/models", body=None, method=None, **headers):
    with server.open(
        path, body, {name.replace("_", "-"): value for name, value in headers.items()}, method
    ) as response:
        return response.status


def test_a_public_address_needs_a_key():
    command = [BINARIES / "scripted-server", "--host", "0.0.0.0", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2 and "--api-key" in result.stderr


def test_a_port_in_use_is_reported(server):
    command = [BINARIES / "scripted-server", "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2 and "--port" in result.stderr


def test_the_key_goes_in_either_header():
    with scripted("--api-key", "sesame", key="wrong") as server:
        assert [status(server, path) for path in ("/", "/health", "/v1/models", "/metrics", "/status")] == [
            200,
            200,
        ] + [401] * 3
        assert status(server, authorization="Bearer sesame") == 200
        assert status(server, authorization="Bearer other", x_api_key="sesame") == 200
        assert status(server, authorization="Bearer sesam") == status(server, x_api_key="sesame1") == 401
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic.messages.create(model="any", max_tokens=1, messages=[user("Hi.")])
        assert "sesame" not in server.log


def test_a_web_page_cannot_drive_the_server():
    with scripted("--allow-host", "box.test", "--allow-origin", "http://app.test:3000") as server:
        assert [status(server, host=host) for host in ("localhost:1", "[::1]:1", "box.test:1")] == [200] * 3
        assert [status(server, host=host) for host in ("other.test", "localhost.other.test", "")] == [403] * 3
        assert status(server, origin=server.url) == 200
        for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
            assert status(server, CHAT, body_for(CHAT, "Hi."), origin=origin, content_type="text/plain") == 403
        headers = {"origin": "http://app.test:3000", "access-control-request-headers": "authorization"}
        allowed = server.open(CHAT, None, headers, "OPTIONS").headers
        assert (allowed["access-control-allow-origin"], allowed["access-control-allow-headers"]) == tuple(
            headers.values()
        )


def test_routes(server):
    assert status(server, "/", method="HEAD") == 200 and server.json("/health") == {"status": "ok"}
    assert server.json("/v1/nothing", status=404)["error"]["code"] == "not_found"
    assert server.json(MESSAGES, status=405)["type"] == "error"


def test_errors_name_their_field(server):
    error = server.json(CHAT, {"messages": [user("Hi."), user([{"type": "text", "text": 5}])]}, status=400)["error"]
    assert error["message"].startswith("messages[1].content[0].text: ")


def test_a_large_body_may_come_in_chunks(server):
    head = json.dumps(body_for(CHAT, script("Big."), padding=""))[:-2].encode()
    reply = server.json(CHAT, iter([head, *[b"x" * (1 << 20)] * 33, b'"}']))
    assert reply["choices"][0]["message"]["content"] == "Big."


def test_expect_100_is_answered_by_the_size(server):
    for size, expected in [(2, b"HTTP/1.1 100"), (65 << 20, b"HTTP/1.1 413")]:
        with server.socket() as client:
            client.sendall(f"POST {CHAT} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {size}\r\n\r\n".encode())
            assert client.recv(12) == expected


def test_limits_on_structure(server):
    assert "nested" in server.json(CHAT, b'{"a":' + b"[" * 100_000, status=400)["error"]["message"]
    assert "values" in server.json(CHAT, b'{"a":[' + b"0," * 2_000_001 + b"0]}", status=413)["error"]["message"]
    assert status(server, cookie="x" * 70_000) == 431


def test_slow_headers_and_slow_bodies_are_dropped():
    with scripted("--client-timeout", 0.3) as server, server.socket() as headers, server.socket() as body:
        headers.sendall(b"GET / HTTP/1.1\r\nhost: loc")
        body.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: 10\r\n\r\n{{".encode())
        assert body.recv(12) == b"HTTP/1.1 408" and not headers.recv(12).startswith(b"HTTP/1.1 2")


def test_connections_past_the_limit_are_refused():
    with scripted("--client-timeout", 100) as server:
        idle = [server.socket() for _ in range(256)]
        response = server.open("/health")
        assert response.status == 503 and response.headers["retry-after"]
        for connection in idle:
            connection.close()
        wait_until(lambda: status(server) == 200)
