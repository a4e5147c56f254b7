"""A controller that is killed in any stage finishes or undoes the rollout when it returns."""

import signal

import pytest

from stoker.store import rollouts
from tests.support.rollouts import QUICK, Subject, stages, stored
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def alone(stoker, tmp_path):
    stoker.env |= QUICK
    subject = Subject(stoker.start(), "chat", tmp_path)
    # Each stage then lasts long enough to be caught.
    for engine in (subject.old, subject.new):
        engine.set(start_delay=1, token_rate=50)
    return subject


def kill_in(model, id, stage):
    def view():
        return stored(model.server, lambda conn: rollouts.view(conn, id))

    until(lambda: (now := view()).stage == stage or now.ended, 120, every=0.01)
    model.server.stop(signal.SIGKILL)
    assert (view().stage, view().ended) == (stage, None), view().reasons


def slow_down_help(engine):
    launcher = engine.path / "bin" / "vllm"
    pause = "import sys, time\ntime.sleep(2 * ('--help' in str(sys.argv)))"
    launcher.write_text(launcher.read_text().replace("import sys", pause, 1))


def test_upgrade_is_finished_after_a_kill_in_every_stage(alone):
    alone.serve(replicas=2, args={"seed": 1})
    slow_down_help(alone.new)
    id = alone.begin()
    for stage in ("prepare", "start", "check", "shift"):
        kill_in(alone, id, stage)
        alone.server.launch()
    kill_in(alone, id, "promote")
    alone.server.start()
    rollout = alone.finish(id)
    assert (rollout.state, stages(rollout)) == ("promoted", "prepare start check shift promote")
    assert (alone.old.engines(), len(alone.new.engines())) == ([], 2)
    assert len(alone.history().releases) == 2
    assert alone.ask()


def test_bad_release_in_place_is_undone_although_the_old_one_is_gone(alone):
    answer = alone.serve().ask()
    id = alone.begin(args={"load-format": "dummy"}, in_place=True)
    kill_in(alone, id, "check")
    assert alone.old.engines() == []
    alone.server.launch()
    kill_in(alone, id, "undo")
    alone.server.start(ready=False)
    assert alone.ask() == answer
    rollout = alone.finish(id)
    assert (rollout.state, stages(rollout)) == ("rejected", "prepare start check! undo")
    assert (len(alone.old.engines()), alone.new.engines()) == (1, [])


def test_edited_file_takes_the_same_road_and_an_orderly_stop_only_pauses_it(alone):
    spec = alone.serve().fields
    alone.server.stop()
    alone.server.start(models={"chat": spec | {"engine": str(alone.new)}}, ready=False)
    id = alone.view["rollout"]
    alone.reach(id, "check")
    assert alone.server.stop() == 0
    assert alone.server.processes() == []
    alone.server.start(ready=False)
    rollout = alone.finish(id)
    assert rollout.state == "promoted", rollout.reasons
