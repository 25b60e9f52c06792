"""The real coding agents, started with the settings that the server prints, on a scripted model.

`scripts/test agents` installs them. Each has a home of its own, and a proxy on loopback that refuses any other host.
"""

import os
import re
import shlex
import socketserver
import subprocess
import threading

import pytest
from harness import BINARIES, call, script, scripted, wait_until

PROGRAMS = BINARIES.parent / "agents" / "node_modules" / ".bin"
KEY = "sesame"
# Each byte is a token of the scripted model.
SERVER = ("--context", 1_000_000, "--chunk", 8192, "--conversation-bytes", 64 << 20, "--api-key", KEY)
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "npm_config_offline": "true",
}
QUIET_CODEX = "-c analytics.enabled=false -c check_for_update_on_startup=false -c features.plugins=false"


class Refuser(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline().decode().strip())
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")


@pytest.fixture
def shell(tmp_path):
    """Runs a line of bash in an empty folder, as a user with an empty home."""
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuser) as proxy:
        proxy.asked, proxy.daemon_threads = [], True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        proxies = dict.fromkeys(
            ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], f"http://127.0.0.1:{proxy.server_address[1]}"
        )
        proxies["NO_PROXY"] = "127.0.0.1"
        environment = {**QUIET, **proxies, **{name.lower(): value for name, value in proxies.items()}}
        environment |= {
            "HOME": str(tmp_path / "home"),
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "STRATA_API_KEY": KEY,
        }

        def run(line):
            options = {"cwd": tmp_path / "work", "env": environment, "stdin": subprocess.DEVNULL, "timeout": 300}
            result = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=False, **options)
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        yield run
        proxy.shutdown()
        assert proxy.asked == []


def printed(server, comment):
    return wait_until(lambda: re.search(rf"^# {comment}.*\n(.+)\n", server.log, re.MULTILINE))[1]


def task(folder, command):
    """Three calls, each of which prints what the model is to say next. The second has lost two of its tags."""
    damaged = command("echo made > result; cat 2").replace("<tool_call>\n", "").replace("</parameter>\n", "", 1)
    for name, said in enumerate([damaged, command("cat result 3"), "All done."], start=1):
        (folder / "work" / str(name)).write_text(script(said, "Next."))
    return shlex.quote(script(command("cat 1"), "First."))


def check(server, folder, output, route):
    print(server.log)
    assert "All done." in output and (folder / "work" / "result").read_text() == "made\n"
    wait_until(lambda: server.log.count("starting on") == server.log.count("; generated"))
    turns = re.findall(rf"^{route}: prompt (\d+), cached (\d+).*; (called a tool|ended)$", server.log, re.MULTILINE)
    # A title is asked for beside the conversation, with a far shorter prompt.
    longest = max(int(prompt) for prompt, _, _ in turns)
    turns = [(int(cached) / int(prompt), ending) for prompt, cached, ending in turns if 2 * int(prompt) > longest]
    print(f"{route}: follow-ups cached", ", ".join(f"{share:.1%}" for share, _ in turns[1:]))
    assert [ending for _, ending in turns] == ["called a tool"] * 3 + ["ended"]
    assert all(share >= 0.95 for share, _ in turns[1:])
    assert server.log.count("1 of its calls repaired") == 1 and not re.search(
        r"^/v1.*: \d{3} ", server.log, re.MULTILINE
    )


def test_claude_code(shell, tmp_path):
    with scripted(*SERVER) as server:
        prompt = task(tmp_path, lambda line: call("Bash", command=line, description="A step"))
        output = shell(f"{printed(server, 'Claude Code, in bash')}\nclaude -p {prompt} --allowedTools Bash")
        check(server, tmp_path, output, "/v1/messages")


def test_codex(shell, tmp_path):
    with scripted(*SERVER) as server:
        prompt = task(tmp_path, lambda line: call("exec_command", cmd=line, max_output_tokens=999))
        options = f"{QUIET_CODEX} exec --skip-git-repo-check --sandbox workspace-write"
        check(server, tmp_path, shell(f"{printed(server, 'Codex')} {options} {prompt}"), "/v1/responses")


def test_opencode(shell, tmp_path):
    with scripted(*SERVER) as server:
        prompt = task(tmp_path, lambda line: call("bash", command=line, description="A step"))
        output = shell(f"{printed(server, 'OpenCode, in bash')}\nopencode run {prompt}")
        check(server, tmp_path, output, "/v1/chat/completions")
        title, first = sorted(
            re.findall(r"prompt (\d+), cached 0.*generated (\d+)", server.log), key=lambda t: int(t[0])
        )
        assert int(title[1]) < int(first[1]), "the title is written without reasoning"
