import os

import pytest

from stoker.spec.settings import Settings
from tests.engines.mock_hub import MockHub
from tests.engines.wheels import Index
from tests.support.fake_engine import FakeVllm, fake_weights


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "home").mkdir()
    return Settings(
        home=tmp_path / "home", cache=tmp_path / "cache", vllm_cpu_wheels="http://127.0.0.1:1"
    )


@pytest.fixture
def index(tmp_path, monkeypatch):
    """pip is set up to see a folder of tiny wheels and nothing else."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    with Index(tmp_path / "wheels") as made:
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", str(made.folder))
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        yield made


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with MockHub() as made:
        monkeypatch.setenv("HF_ENDPOINT", made.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        yield made


@pytest.fixture
def vllm(tmp_path):
    return FakeVllm(tmp_path / "vllm")


@pytest.fixture
def weights(tmp_path):
    return fake_weights(tmp_path / "weights")
