"""The terminal chat, on the tiny fixture, through a pseudo-terminal and through pipes.

The fixture's words mean nothing, so a message is known by the length of its prompt and by the greedy answer.
"""

import os
import re
import shutil
import signal
import subprocess

import gguf
import numpy as np
import pexpect
import pytest
from harness import BINARIES, PATIENCE, ROOT, Server, assistant, user

CONTEXT = 16384
BRIEF = ["--temperature", "0", "--reasoning", "none", "--max-tokens", "6", "--threads", "1"]
# The first token wins ever after.
ENDLESS = ["--temperature", "0", "--presence-penalty", "-100", "--no-loop-guard", "--threads", "1"]
FIGURES = r"\[(\d+) prompt tokens in [^\]]*\]"
# The editor turns bracketed paste on when it is ready for keys.
PROMPT = re.escape("\x1b[?2004h")
UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"
POISON = "~"


class EmbeddingReader(gguf.GGUFReader):
    """Skips the other tensors, some of whose types the package does not know."""

    def _build_tensors(self, start, fields):
        super()._build_tensors(start, [field for field in fields if field.name == "token_embd.weight"])


def poison(shard):
    """Appends the embedding as f32, with one letter's row finite but so large that the model overflows."""
    reader = EmbeddingReader(shard, "r+")
    (embedding,) = reader.tensors
    rows = gguf.dequantize(embedding.data, embedding.tensor_type)
    rows[reader.fields["tokenizer.ggml.tokens"].contents().index(POISON)] = np.finfo(np.float32).max
    *_, kind, offset = embedding.field.parts
    with open(shard, "ab") as file:
        file.write(bytes(-file.tell() % reader.alignment))
        kind[0], offset[0] = gguf.GGMLQuantizationType.F32, file.tell() - reader.data_offset
        file.write(rows.tobytes())


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    shards = [shutil.copy(shard, folder) for shard in sorted(ROOT.glob("tests/fixtures/qwen4exp-tiny-mixed-*.gguf"))]
    poison(shards[0])
    target = ["--gpu", "none", "--precision", "float", "--ctx", str(CONTEXT), "--chunk", "64"]
    subprocess.run([BINARIES / "stratac", "build", shards[0], *target, "-o", folder / "plan.sp"], check=True)
    return folder / "plan.sp"


@pytest.fixture(scope="module")
def expected(plan):
    """The server's prompt length and answer for some messages."""
    with Server("strata-run", plan, "--serve", *BRIEF) as server:

        def ask(*messages):
            choice, usage = server.chat(list(messages))
            return usage["prompt_tokens"], choice["message"]["content"]

        yield ask


class Terminal:
    def __init__(self, plan, home, *options):
        environment = {**os.environ, "TERM": "xterm", "XDG_CACHE_HOME": str(home)}
        command = [str(BINARIES / "strata-run"), str(plan), *options]
        self.child = pexpect.spawn(
            command[0], command[1:], cwd=home, env=environment, timeout=PATIENCE, encoding="utf-8"
        )
        self.child.expect(PROMPT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    def type(self, keys):
        """All that is shown until the next prompt."""
        self.child.send(keys)
        self.child.expect(PROMPT)
        return self.child.before

    def prompt_tokens(self, keys):
        return int(re.search(FIGURES, self.type(keys))[1])

    def wait_for_exit(self):
        self.child.expect(pexpect.EOF)
        self.child.wait()
        return self.child.exitstatus, self.child.signalstatus


def system(content):
    return {"role": "system", "content": content}


def run(plan, *options, **more):
    command = [BINARIES / "strata-run", plan, *BRIEF, *options]
    return subprocess.run(command, capture_output=True, timeout=PATIENCE, **more)


def prompt_lengths(result):
    return [int(count) for count in re.findall(FIGURES, result.stderr.decode())]


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~/etc/one\r\ttwo\r\rthree\x1b[201~\r",
        f"/etc/one{ALT_ENTER}\x16\ttwo{ALT_ENTER}{ALT_ENTER}three\r",
        '"""\r/etc/one\r\x16\ttwo\r\rthree\r"""\r',
    ],
    ids=["pasted", "alt-enter", "quoted"],
)
def test_several_lines_are_one_message(plan, expected, tmp_path, keys):
    with Terminal(plan, tmp_path, *BRIEF) as terminal:
        assert terminal.prompt_tokens(keys) == expected(user("/etc/one\n\ttwo\n\nthree"))[0]
        terminal.child.send(CTRL_D)
        assert terminal.wait_for_exit() == (0, None)
        assert "prompt tokens" not in terminal.child.before


def test_the_commands(plan, expected, tmp_path):
    (tmp_path / "my notes.txt").write_text("Notes.\n")
    first, answer = expected(system("Be brief."), user("Hello"))
    second, _ = expected(system("Be brief."), user("Hello"), assistant(answer), user("More"))
    with Terminal(plan, tmp_path, *BRIEF, "--system", "Be brief.") as terminal:
        assert "no message yet" in terminal.type("/retry\r")
        assert terminal.prompt_tokens("Hello\r") == first
        assert terminal.prompt_tokens("More\r") == second
        assert terminal.prompt_tokens("/retry\r") == second
        terminal.type("/undo\r")
        assert terminal.prompt_tokens("More\r") == second
        assert "/reasoning EFFORT" in terminal.type("/he\t\r")
        assert "not a command" in terminal.type("/new york\r")
        assert "must be one of" in terminal.type("/reasoning lots\r")
        assert "gone.txt: cannot read" in terminal.type("/file gone.txt\r")
        for command in ("/new", "/system", "/file my n\t"):
            terminal.type(command + "\r")
        assert terminal.prompt_tokens("Why?\r") == expected(user("my notes.txt:\n```\nNotes.\n```\n\nWhy?"))[0]
        terminal.type("/new\r")
        terminal.type("/reasoning low\r")
        assert terminal.prompt_tokens("Hello\r") != expected(user("Hello"))[0]
        terminal.child.send("/exit\r")
        assert terminal.wait_for_exit() == (0, None)


def test_history_outlasts_the_program_and_is_private(plan, tmp_path):
    with Terminal(plan, tmp_path, *BRIEF) as terminal:
        length = terminal.prompt_tokens(f"Remember{ALT_ENTER}this\r")
        terminal.type(" but not this secret\r")
    with Terminal(plan, tmp_path, *BRIEF) as terminal:
        assert terminal.prompt_tokens(UP + "\r") == length
    assert (tmp_path / "strata" / "chat-history").stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_the_answer_and_not_the_program(plan, tmp_path):
    with Terminal(plan, tmp_path, *ENDLESS) as terminal:
        assert "Ctrl-D or /exit leaves" in terminal.type("never sent" + CTRL_C)
        for _ in range(2):
            terminal.child.send("Hello\r")
            terminal.child.expect_exact("\x1b[2m")
            assert "; stopped]" in terminal.type(CTRL_C)
        terminal.child.kill(signal.SIGTERM)
        assert terminal.wait_for_exit() == (None, signal.SIGTERM)


def test_a_message_that_fails_does_not_end_the_chat(plan, expected, tmp_path):
    (tmp_path / "long.txt").write_text("1 " * CONTEXT)
    _, answer = expected(user("Hello"))
    with Terminal(plan, tmp_path, *BRIEF) as terminal:
        terminal.type("Hello\r")
        terminal.type("/file long.txt\r")
        assert f"context of {CONTEXT}" in terminal.type("Why?\r")
        assert "not finite" in terminal.type(POISON + "\r")
        assert terminal.prompt_tokens("More\r") == expected(user("Hello"), assistant(answer), user("More"))[0]


def test_piped_lines_are_messages(plan, expected):
    first, answer = expected(user("Hello"))
    second, another = expected(user("Hello"), assistant(answer), user("/help"))
    result = run(plan, input="\ufeffHello\r\n\r\n/help\n/new\nHello\n/exit\nUnread\n".encode())
    assert (result.returncode, prompt_lengths(result)) == (0, [first, second, first])
    assert result.stdout.decode() == f"{answer}\n{another}\n{answer}\n" and b"\x1b" not in result.stderr


def test_a_piped_line_that_fails_decides_the_exit_code_at_the_end(plan, expected):
    for line, code in (("1 " * CONTEXT, 4), (POISON, 5)):
        result = run(plan, input=f"{line}\nHello".encode())
        assert (result.returncode, prompt_lengths(result)[-1]) == (code, expected(user("Hello"))[0])
        assert b"Line 1 was dropped" in result.stderr


def test_a_prompt_takes_files_and_a_system_prompt(plan, expected, tmp_path):
    (tmp_path / "a.txt").write_text("Café\r\n", encoding="utf-16")
    options = ["--system", "Be brief.", "--prompt", "Why?"]
    result = run(plan, *options, "--file", "a.txt", "--file", "-", input=b"Piped", cwd=tmp_path)
    length, answer = expected(system("Be brief."), user("a.txt:\n```\nCafé\n```\n\n```\nPiped\n```\n\nWhy?"))
    assert (prompt_lengths(result), result.stdout.decode()) == ([length], answer + "\n")

    assert prompt_lengths(run(plan, *options, input=b"Unread")) == [expected(system("Be brief."), user("Why?"))[0]]
    result = run(plan, *options, "--file", plan)
    assert result.returncode == 3 and b"not text" in result.stderr
