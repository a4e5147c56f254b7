"""Other people's gateways, installed from their own packages and started with their own flags."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

from benchmarks.harness.processes import Server, answers, running
from stoker.spec.home import default_cache
from tests.support.waiting import free_port

PACKAGES = {
    "vllm-router": "vllm-router==0.1.17",
    "smg": "smg==1.13.0",
    "litellm": "litellm[proxy]==1.108.0",
}
# smg would look the model up on the Hub, for a tokenizer that HTTP routing does not use.
FIRST_WORDS = {"smg": ["launch", "--disable-tokenizer-autoload"]}
CACHE = default_cache().with_name("stoker-benchmarks")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOG": "ERROR",
}


def install(name):
    """The `bin` folder of a peer's environment, which is built on first use."""
    folder = CACHE / PACKAGES[name].replace("==", "-").replace("[proxy]", "")
    if not (folder / "complete").exists():
        print(f"Installing {PACKAGES[name]} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qq", PACKAGES[name]], check=True)
        (folder / "complete").touch()
    return folder / "bin"


@contextmanager
def router(name, policy, engines, model="model", cores=None, flags=()):
    """vllm-router or smg over the engines' URLs, once it has relayed a request."""
    port = free_port()
    command = [install(name) / name, *FIRST_WORDS.get(name, [])]
    command += ["--worker-urls", *engines, "--policy", policy, "--log-level", "error"]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), *flags]
    with running(command, cores, os.environ | OFFLINE) as process:
        server = Server(f"http://127.0.0.1:{port}", process.pid)
        process.wait_for(lambda: answers(server, model))
        yield server


@contextmanager
def litellm(engines, folder, model="model", cores=None):
    deployments = [
        {
            "model_name": model,
            "litellm_params": {"model": f"hosted_vllm/{model}", "api_base": f"{url}/v1"},
        }
        for url in engines
    ]
    config = folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": deployments}))
    port, key = free_port(), f"sk-{secrets.token_hex(32)}"
    command = [install("litellm") / "litellm", "--config", config]
    command += ["--host", "127.0.0.1", "--port", port]
    with running(command, cores, os.environ | OFFLINE | {"LITELLM_MASTER_KEY": key}) as process:
        server = Server(f"http://127.0.0.1:{port}", process.pid, key)
        process.wait_for(lambda: answers(server, model))
        yield server
