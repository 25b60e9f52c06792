"""The Windows programs, under Wine. `scripts/test windows` builds them and prepares Wine."""

import re
import shutil
import signal
import subprocess
import sys

import pexpect
import pytest
from harness import BINARIES, PATIENCE, ROOT, Server, user

WINE = shutil.which("wine")
PROGRAMS = BINARIES.parent / "cross" / "x86_64-pc-windows-gnu" / "cross"
FIXTURES = ROOT / "tests" / "fixtures"
MODEL = FIXTURES / "qwen4exp-tiny-mixed-00001-of-00002.gguf"
EXPECTED = FIXTURES / "qwen4exp-tiny-mixed.expected"
GREEDY = ["--temperature", "0", "--reasoning", "none", "--threads", "2"]


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def run(program, *arguments):
    result = subprocess.run([WINE, PROGRAMS / f"{program}.exe", *arguments], capture_output=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr.decode()
    return result


def build(plan, *options):
    run("stratac", "build", on_drive(MODEL), "--gpu", "none", "--ctx", "8k", *options, "-o", on_drive(plan))
    return on_drive(plan)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return build(tmp_path_factory.mktemp("wine") / "Zoë's plans" / "plan.sp")


@pytest.mark.parametrize(("precision", "tolerances"), [("float", "float"), ("fast", "int8")])
def test_the_fixture_scores_within_its_tolerances(tmp_path, precision, tolerances):
    plan, logits = build(tmp_path / "plan.sp", "--precision", precision), tmp_path / "logits.npy"
    run("strata-run", plan, "--score", on_drive(EXPECTED / "tokens.npy"), "--logits", on_drive(logits))
    compare = [sys.executable, "-m", "tools.check.compare", "logits", logits, EXPECTED, tolerances]
    subprocess.run(compare, cwd=ROOT, check=True)


def test_the_server_answers_as_the_command_line_does_and_stops_on_ctrl_c(plan):
    printed = run("strata-run", plan, *GREEDY, "--max-tokens", "8", "--prompt", "Grüß dich").stdout.decode()
    with Server(WINE, PROGRAMS / "strata-run.exe", plan, "--serve", *GREEDY) as server:
        chunks = server.openai.chat.completions.create(
            model="", messages=[user("Grüß dich")], max_tokens=8, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) + "\n" == printed
        assert server.json("/markdown", {"text": "*a*"}) == {"html": "<p><em>a</em></p>\n"}
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0


def console(plan, *options):
    """The chat, at its first prompt."""
    chat = pexpect.spawn(WINE, [str(PROGRAMS / "strata-run.exe"), plan, *options], timeout=PATIENCE, encoding="utf-8")
    chat.expect(r"/help\.[^>]*>")
    return chat


def test_a_paste_is_one_message(plan):
    text, options = "one\n\ttwo\n\nthree", [*GREEDY, "--max-tokens", "1"]
    figures = run("strata-run", plan, *options, "--prompt", text).stderr.decode()
    with console(plan, *options) as chat:
        chat.send(text.replace("\n", "\r") + "\r")
        chat.expect(r"\[(\d+) prompt")
        assert chat.match[1] == re.search(r"\[(\d+) prompt", figures)[1]


def test_ctrl_c_stops_the_answer_and_not_the_program(plan):
    # With this penalty the first token wins ever after.
    with console(plan, "--temperature", "0", "--presence-penalty", "-100", "--no-loop-guard", "--threads", "1") as chat:
        chat.send("Hello\r")
        chat.expect_exact("\x1b[2m")
        chat.sendintr()
        chat.expect(r"stopped\][^>]*>")
        chat.send("/exit\r")
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0
