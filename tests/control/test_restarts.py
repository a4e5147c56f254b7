"""What a server finds when it comes back."""

import os
import signal

import pytest

from tests.support.fake_engine import FakeVllm, fake_weights
from tests.support.models import Model, alive
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_a_killed_servers_replicas_are_adopted_in_whatever_state(stoker, tmp_path):
    vllm = FakeVllm(tmp_path / "vllm")
    ready, dead, warm, starting = (
        Model(stoker, name, tmp_path / name) for name in ("serving", "dead", "warm", "starting")
    )
    file = {
        "serving": {"source": str(fake_weights(tmp_path / "weights")), "engine": str(vllm)},
        "dead": dead.spec(),
    }
    stoker.start(models=file)
    warm.deploy(replicas={"min": 0, "max": 1, "idle": 0, "warm": 600}).ask()
    warm.wait(lambda: warm.states == ["warm"])
    starting.put({"start_delay": 3})
    starting.wait(lambda: any(replica["pid"] for replica in starting.view["replicas"]))
    before = {model: model.view["replicas"][0] for model in (ready, dead, warm, starting)}
    launches = len(vllm.calls())

    stoker.stop(signal.SIGKILL)
    os.kill(before[dead]["pid"], signal.SIGKILL)
    until(lambda: not alive(before[dead]["pid"]))
    stoker.start(models=file)

    assert all(model.ask() for model in before)
    for model in (ready, warm, starting):
        assert [replica["pid"] for replica in model.view["replicas"]] == [before[model]["pid"]]
    assert len(vllm.calls()) == launches
    dead.replaced(before[dead])
    assert stoker.stop() == 0
    until(lambda: not stoker.processes())


def test_a_model_that_serve_no_longer_names_is_stopped_though_its_engine_ran(stoker, tmp_path):
    old, new = (Model(stoker, name, tmp_path / name) for name in ("old", "new"))
    stoker.start(models={"old": old.spec()})
    release = old.view["release"]
    stoker.stop(signal.SIGUSR1)
    assert old.engines

    stoker.start(models={"new": new.spec()})
    view = old.settle()
    assert (view["state"], view["release"], view["replicas"]) == ("stopped", release, [])
    assert not old.engines
    assert (old.post().status_code, new.post().status_code) == (404, 200)
