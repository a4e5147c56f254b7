"""Replica counts, the warm tier and making room, under a real server."""

import psutil
import pytest

from stoker.runtimes import hardware
from tests.support.load import Load
from tests.support.models import alive

pytestmark = pytest.mark.slow

ON_DEMAND = {"min": 0, "max": 1}


def share(part):
    """That part of this machine's memory. Only the accounts hold it: the fake engine is small."""
    return {"memory": int(hardware.detect().memory * part)}


def test_twenty_requests_wake_one_engine_and_idleness_stops_it(named):
    model = named("sleepy").deploy({"start_delay": 0.5}, replicas={"min": 0, "max": 4, "idle": 1})
    assert (model.view["state"], model.engines) == ("idle", [])
    assert len({answer.result(60) for answer in model.ask_later(20)}) == 1
    assert model.starts == 1
    model.wait(lambda: model.view["state"] == "idle" and not model.states)
    assert not model.engines


def test_load_adds_replicas_and_they_go_again_without_losing_a_request(named):
    bounds = {"min": 1, "max": 3, "target": 2, "idle": 1}
    model = named("elastic").deploy({"token_rate": 30}, replicas=bounds)
    with Load(model.server.url, model.name, clients=1):
        with Load(model.server.url, model.name, clients=8, pause=0):
            model.wait(lambda: len(model.ready) == 3)
        model.wait(lambda: model.states == ["ready"])
    assert model.starts == 3


@pytest.mark.parametrize("how", ["scale", "delete"])
def test_open_streams_finish_before_their_replica_stops(named, how):
    model = named("draining").deploy({"token_rate": 30})
    [engine] = model.engines
    [answer] = model.ask_later(stream=True, max_tokens=60)
    model.wait(lambda: model.ready[0]["in_flight"] == 1)
    model.scale(0, 0) if how == "scale" else model.delete()
    model.wait(lambda: model.states == ["draining"])
    assert model.post().status_code == (503 if how == "scale" else 404)
    assert answer.result(60)
    model.wait(lambda: not alive(engine.pid))


def test_a_warm_replica_is_frozen_wakes_on_a_request_and_stops_in_the_end(named):
    model = named("warm").deploy(replicas={**ON_DEMAND, "idle": 0.5, "warm": 600})
    first = model.ask()
    [engine] = model.engines
    model.wait(lambda: psutil.Process(engine.pid).status() == psutil.STATUS_STOPPED)
    assert (model.view["state"], model.states) == ("idle", ["warm"])
    assert model.ask() == first
    assert model.starts == 1

    model.deploy(replicas={**ON_DEMAND, "idle": 0.5, "warm": 0.5})
    model.wait(lambda: not model.states and not alive(engine.pid))


def test_the_least_recently_used_model_makes_room(named):
    a, b, c = (named(n).deploy(replicas=ON_DEMAND, resources=share(0.4)) for n in "abc")
    assert a.ask() and b.ask()
    # Both become idle before the third is wanted, and `a` is then used once more.
    a.wait(lambda: a.view["replicas"][0]["in_flight"] == b.view["replicas"][0]["in_flight"] == 0)
    with Load(a.server.url, a.name, clients=1):
        assert c.ask()
    assert (a.states, b.states, c.states) == (["ready"], [], ["ready"])
    assert a.starts == 1
    assert any("gives way to c" in event for event in b.events)


def test_a_warm_replica_gives_up_its_memory(named):
    bounds = {**ON_DEMAND, "idle": 0, "warm": 600}
    resting = named("resting").deploy(replicas=bounds, resources=share(0.6))
    resting.ask()
    resting.wait(lambda: resting.states == ["warm"])
    assert named("wanted").deploy(resources=share(0.6)).ask()
    assert resting.engines == []


def test_two_busy_models_that_do_not_fit_together_take_turns(named):
    a, b = (named(n).deploy(replicas=ON_DEMAND, resources=share(0.6)) for n in ("one", "two"))
    with Load(a.server.url, a.name, clients=2) as load:
        assert b.ask()
        load.more()
    assert (a.starts, b.starts) == (2, 1)
    # Its wait for room, the other's whole turn, is no part of how long it takes to start.
    events = b.server.admin.get("/admin/v1/events?model=two").json()["events"]
    ordered, ready = (
        e for e in events if e["message"].startswith("Starting") or "became" in e["message"]
    )
    assert float(ready["message"].split()[-2]) < ready["time"] - ordered["time"] - 1


def test_models_get_room_in_the_order_in_which_they_asked(named):
    models = [named(name).deploy(replicas=ON_DEMAND, resources=share(0.6)) for name in "zyxw"]
    models[0].ask()
    answered, asked = [], []
    for model in models[1:]:
        asked += model.ask_later()
        asked[-1].add_done_callback(lambda _, name=model.name: answered.append(name))
        model.wait(lambda m=model: "Waiting for" in str(m.view) or m.name in answered)
    model.wait(lambda: len(answered) == 3, 120)
    assert all(each.result() for each in asked)
    assert answered == list("yxw")


def test_a_model_that_other_minimums_leave_no_room_for_says_so_until_they_do(named):
    first = named("first").deploy(resources=share(0.6))
    second = named("second").deploy(resources=share(0.6))
    assert second.view["state"] == "failed" and "GiB" in second.view["error"]
    assert second.post().status_code == 503
    first.scale(0, 1)
    second.wait(lambda: second.view["state"] == "ready")
    assert first.engines == []
