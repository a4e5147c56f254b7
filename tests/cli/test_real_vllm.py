"""The commands that read an engine's own output, on real vLLM."""

import json
import subprocess

from stoker.cli.example import curl_line, key_for
from stoker.client import Client
from stoker.spec.home import Home
from tests.support.real import CHAT, ENGINE


def test_the_curl_line_chat_and_logs_work(real):
    with Client(home=real.home) as client:
        line = curl_line(real.url, client.model("chat"), key_for(real.url, "chat", Home(real.home)))
    answer = json.loads(subprocess.check_output(f"{line} -sSf", shell=True))
    assert answer["choices"][0]["message"]["content"]

    asked = real.run("chat", "chat", "What is the capital of France?", "--max-tokens", "20")
    assert asked.stdout.strip()
    log = real.run("logs", "chat").stdout
    assert "INFO" in log
    assert "\x1b" not in log


def test_a_flag_that_vllm_lacks_is_named_and_leaves_no_model(real):
    flags = ["--", "--max-model-length", "512"]
    refused = real.run("deploy", CHAT, "--name", "typo", "--engine", ENGINE, *flags, check=False)
    assert refused.returncode == 1
    assert "Did you mean --max-model-len?" in refused.stderr
    assert real.model("typo") is None
