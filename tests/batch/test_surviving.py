import random
import signal
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from tests.batch.support import done, ended, ids, line, lines_of, submit, text_of
from tests.support.fake_engine import FakeEngine, FakeVllm, fake_weights
from tests.support.load import ask
from tests.support.server import Stoker
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def crash(server):
    """A client of the server that follows. Other tests share the real one, and use its gRPC."""
    server.stop(signal.SIGKILL)
    return server.start("--grpc-port", 0).openai()


@contextmanager
def unable_to_complete(server):
    """Finalizing is too quick to aim at, so its last commit is held back."""
    with closing(sqlite3.connect(server.home / "stoker.db", timeout=60)) as db:
        db.execute(
            "CREATE TRIGGER hold BEFORE UPDATE ON batches WHEN new.state = 'completed' "
            "BEGIN SELECT raise(ABORT, 'held'); END"
        )
        try:
            yield
        finally:
            db.execute("DROP TRIGGER hold")


def run_through_crashes(server, rows, kills, seed):
    """Kills it once the batch is made, at random counts of finished rows, and in finalizing."""
    chance, client = random.Random(seed), server.openai()
    with unable_to_complete(server):
        batch = submit(client, rows)
        client = crash(server)
        for count in sorted(chance.sample(range(1, len(rows) * 2 // 3), kills)):
            until(lambda count=count, client=client: done(client, batch) >= count, 400)
            time.sleep(chance.random() / 2)
            stored = done(client, batch)
            client = crash(server)
            assert done(client, batch) >= stored
        until(lambda: client.batches.retrieve(batch.id).status == "finalizing", 400)
        time.sleep(chance.random() / 20)
        server.stop(signal.SIGKILL)
    return whole(crash(server), batch, rows)


def whole(client, batch, rows):
    batch = ended(client, batch, 400)
    results = lines_of(client, batch.output_file_id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert ids(results) == ids(rows)
    usages = [result["response"]["body"]["usage"] for result in results]
    assert batch.request_counts.completed == len(rows)
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    outputs = [file.filename for file in client.files.list(purpose="batch_output")]
    assert outputs.count(f"{batch.id}_output.jsonl") == 1
    return results


def test_kills_lose_and_repeat_no_row_on_real_vllm(real):
    rows = [line(n, f"Name a city, then count to {n}.", model="chat") for n in range(150)]
    results = run_through_crashes(real, rows, kills=2, seed=1)
    assert all(text_of(result) for result in results)


def test_kills_cost_only_the_rows_that_were_not_stored(stoker):
    with FakeEngine(token_rate=100) as engine:
        stoker.start(models={"model": {"urls": [engine.url], "max_concurrent": 8}})
        rows = [line(n) for n in range(600)]
        results = run_through_crashes(stoker, rows, kills=2, seed=2)

        assert engine.state()["requests"] < 1.5 * len(rows)
        for number in (0, 299, 599):
            assert text_of(results[number]) == ask(
                stoker.http, "model", False, 8, f"Question {number}"
            )


def test_a_batch_wakes_and_fills_every_replica_and_outlives_an_upgrade(stoker, tmp_path):
    old, new = (FakeVllm(tmp_path / name, token_rate=50) for name in ("old", "new"))
    model = {"source": fake_weights(tmp_path / "weights"), "engine": old, "max_concurrent": 4}
    model["replicas"] = {"min": 0, "max": 2, "target": 4}
    stoker.start(models={"model": model}, env={"STOKER_ROLLOUT_STEP": "1"})
    client, rows = stoker.openai(), [line(n, max_tokens=40) for n in range(900)]

    batch = submit(client, rows)
    stoker.wait(lambda: [r["in_flight"] for r in stoker.replicas("model")] == [3, 3], 120)
    stoker.run("upgrade", "model", "--engine", new, "--force")
    for engine in new.engines():
        engine.set(token_rate=0)

    whole(client, batch, rows)
    assert any("Question" in r["raw"] for engine in new.engines() for r in engine.requests())


@pytest.mark.postgres
def test_a_standby_carries_on_from_shared_storage(postgres, tmp_path):
    shared = {
        "STOKER_DB": postgres.new_database(),
        "STOKER_FILES_URL": (tmp_path / "bucket").as_uri(),
        "STOKER_LEASE": "3",
    }
    with (
        FakeEngine(token_rate=50) as engine,
        Stoker(tmp_path / "first", shared) as leader,
        Stoker(tmp_path / "second", shared) as standby,
    ):
        model = {"urls": [engine.url], "max_concurrent": 4}
        leader.start("--role", "controller", models={"model": model})
        client = standby.start("--role", "controller").openai()
        rows = [line(n) for n in range(400)]
        batch = submit(client, rows)
        until(lambda: done(client, batch))

        leader.stop(signal.SIGKILL)
        assert done(client, batch) < len(rows)
        engine.set(token_rate=0)

        whole(client, batch, rows)
        assert len(list((tmp_path / "bucket").iterdir())) == 2


def test_old_files_and_batches_expire(stoker):
    with FakeEngine() as engine:
        stoker.start(models={"model": {"urls": [engine.url]}}, env={"STOKER_KEEP_FILES": "4"})
        client = stoker.openai()
        assert ended(client, submit(client, [line(1)])).status == "completed"
        until(lambda: not list(client.batches.list()) and not list(client.files.list()))
        until(lambda: not list((stoker.home / "files").iterdir()))


def test_a_batch_waits_for_a_model_that_is_deleted_and_deployed_again(stoker):
    with FakeEngine(token_rate=10) as engine:
        models = {"model": {"urls": [engine.url], "max_concurrent": 4}}
        with stoker.start(models=models).openai() as client:
            batch = submit(client, [line(n) for n in range(300)])
            until(lambda: done(client, batch))
            stoker.run("delete", "model")
            until(lambda: "does not exist" in (client.batches.retrieve(batch.id).waiting or ""))
            engine.set(token_rate=0)
            stoker.run("apply", "-f", stoker.config(models))
            counts = ended(client, batch).request_counts
    assert (counts.completed, counts.failed) == (300, 0)
