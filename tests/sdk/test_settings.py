"""What the server prints at start."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness import scripted, wait_until

KEY = "it's $ecret"
SHELLS = {
    "bash": (["bash", "-c"], 'codex() { printf "%s\\n" "$@"; }'),
    "PowerShell": (["pwsh", "-NoProfile", "-Command"], "function codex { $args }"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_the_settings_can_be_pasted_as_they_are(shell, tmp_path):
    command, codex = SHELLS[shell]
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on the path")
    with scripted("--api-key", KEY, "--context", 65536) as server:
        wait_until(lambda: "\ncodex " in server.log)
        lines = re.findall(rf"^# .*{shell}.*\n.+$", server.log, re.MULTILINE)
        environment = {**os.environ, "STRATA_API_KEY": KEY, "HOME": str(tmp_path)}
        environment |= {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        pasted = "\n".join([codex, *lines, "env"])
        output = subprocess.run([*command, pasted], env=environment, capture_output=True, text=True, check=True).stdout
        assert KEY not in server.log and "warning" not in server.log
    values = dict(line.split("=", 1) for line in output.splitlines() if "=" in line)
    assert (values["ANTHROPIC_BASE_URL"], values["ANTHROPIC_AUTH_TOKEN"]) == (server.url, KEY)
    assert values["ANTHROPIC_MODEL"] and values["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert (values["model_providers.strata.base_url"], values["model_context_window"]) == (f"{server.url}/v1", "65536")
    assert (
        json.loads(values["OPENCODE_CONFIG_CONTENT"])["provider"]["strata"]["options"]["baseURL"] == f"{server.url}/v1"
    )


def test_a_context_that_is_too_small_for_agents_gets_a_warning(server):
    wait_until(lambda: "warning: a context of 32768 tokens is too small for coding agents" in server.log)
