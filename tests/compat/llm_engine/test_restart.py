import json
import signal

import pytest

from tests.compat.llm_engine.support import (
    GREEDY,
    job_in,
    new_bundle,
    new_endpoint,
    new_job,
    ok,
    task,
    task_in,
)
from tests.support.fake_engine import FakeEngine


@pytest.mark.slow
def test_tasks_and_jobs_survive_a_crash(stoker, empty_database, tmp_path):
    url = empty_database.url.render_as_string(hide_password=False)
    stoker.env |= {
        "STOKER_DB": url,
        "STOKER_LEASE": "2",
        "STOKER_BATCH_ROOTS": json.dumps([str(tmp_path)]),
    }
    gate, out = tmp_path / "gate", tmp_path / "out.json"
    with FakeEngine() as engine:
        stoker.start(models={"model": {"urls": [engine.url]}})
        engine.set(frozen=True)
        endpoint = new_endpoint(stoker, "work", "async", new_bundle(stoker))
        args = [{"gate": str(gate), "n": n} for n in range(3)]
        tasks = [ok(task(stoker, "async", endpoint, args=each))["task_id"] for each in args]
        job = ok(new_job(stoker, out, {"prompts": ["a", "b"], **GREEDY}))["job_id"]
        task_in(stoker, tasks[0], "STARTED")
        job_in(stoker, job, "running")
        assert ok(stoker.admin.get(f"/v1/async-tasks/{tasks[1]}"))["status"] == "PENDING"

        stoker.stop(signal.SIGKILL)
        gate.touch()
        engine.set(frozen=False)
        stoker.start()

        results = [task_in(stoker, id, "SUCCESS")["result"]["result"] for id in tasks]
        assert [json.loads(result)["args"] for result in results] == args
        assert job_in(stoker, job)["status"] == "completed"
    assert [each["num_completion_tokens"] for each in json.loads(out.read_text())] == [6, 6]
