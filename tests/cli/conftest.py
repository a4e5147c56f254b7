import io
import sys
from types import SimpleNamespace

import pytest

from stoker.cli import main
from stoker.client import Client
from tests.cli.outside import Outside
from tests.support.fake_engine import FakeVllm, fake_weights
from tests.support.server import Stoker


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    return FakeVllm(tmp_path_factory.mktemp("engine") / "vllm")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return fake_weights(tmp_path_factory.mktemp("weights") / "tiny")


@pytest.fixture
def outside(weights, tmp_path):
    with Outside(weights, tmp_path / "outside") as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def server(tmp_path_factory, vllm, weights):
    """A server with the model `chat`. Models that a test adds take little of the machine."""
    with Stoker(tmp_path_factory.mktemp("server") / "home") as running:
        chat = {"source": weights, "resources": {"memory": "64MiB"}}
        running.start("--engine", vllm, "--set", "max_body=1000000", models={"chat": chat})
        yield running


@pytest.fixture
def client(server):
    with Client(home=server.home) as connected:
        yield connected
        for model in connected.models():
            if model.name != "chat":
                connected.delete(model.name)
        server.wait(lambda: len(connected.models()) == 1)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run `stoker ARGS` in this process, which saves a second of imports each time."""
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    # Should a `serve` that is meant to be refused start after all, it reaches nothing.
    for name in ("STOKER_VLLM_CPU_WHEELS", "HF_ENDPOINT"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.setenv("STOKER_PORT", "0")
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["stoker", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == code, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def run(command, server, client, monkeypatch):
    """Like `command`, in the home of the shared server."""
    monkeypatch.setenv("STOKER_HOME", str(server.home))
    return command
