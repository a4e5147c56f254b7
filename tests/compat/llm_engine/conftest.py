import json
from types import SimpleNamespace

import pytest

from tests.support.fake_engine import FakeEngine, FakeVllm, fake_weights
from tests.support.server import Stoker


@pytest.fixture(scope="package")
def llm_engine_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm-engine")
    root, vllm = folder / "jobs", FakeVllm(folder / "vllm")
    root.mkdir()
    env = {
        "STOKER_BATCH_ROOTS": json.dumps([str(root)]),
        "STOKER_ENGINE": str(vllm),
        "STOKER_ROLLOUT_STEP": "0.2",
    }
    with FakeEngine(max_model_len=200) as engine, Stoker(folder / "home", env) as server:
        server.start(models={"model": {"urls": [engine.url], "max_concurrent": 2}})
        weights = str(fake_weights(folder / "weights"))
        yield SimpleNamespace(server=server, engine=engine, root=root, vllm=vllm, weights=weights)


@pytest.fixture
def site(llm_engine_site):
    llm_engine_site.engine.set(token_rate=0, frozen=False)
    llm_engine_site.engine.reset()
    return llm_engine_site


@pytest.fixture
def server(site):
    return site.server
