"""Responses across restarts, other gateways and a store that is down."""

import signal

import openai
import pytest
import sqlalchemy as sa

from stoker.store.database import Database
from stoker.store.responses import responses
from tests.responses.support import ASK, ended, set_all, text_of, total
from tests.support.server import Stoker
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_restart_keeps_conversations_and_finishes_background_work(stoker, models, engines, how):
    # An orderly stop hands its work on without waiting for the lease.
    stoker.env["STOKER_LEASE"] = "1" if how == signal.SIGKILL else "3600"
    client = stoker.start(models=models).openai()
    first = client.responses.create(**ASK)
    set_all(engines, token_rate=2)
    plain = client.responses.create(**ASK, background=True)
    sampled = {**ASK, "temperature": 1, "background": True, "stream": True}
    with client.responses.create(**sampled) as stream:
        events = [event for event, _ in zip(stream, range(6), strict=False)]
    assert text_of(events)

    stoker.stop(how)
    set_all(engines, token_rate=0)
    client = stoker.start(models=models).openai()

    assert ended(client, plain.id).output_text == first.output_text
    events += client.responses.retrieve(events[0].response.id, stream=True, starting_after=5)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"
    assert events[-1].response.output_text == text_of(events)
    assert {events[-1].response.output[0].id} == {
        e.item_id for e in events if hasattr(e, "item_id")
    }
    second = client.responses.create(**ASK, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens


@pytest.mark.postgres
def test_gateways_share_responses_and_outlive_each_other_and_the_store(
    tmp_path, postgres, models, engines
):
    env = {"STOKER_DB": postgres.new_database(), "STOKER_LEASE": "2", "STOKER_NO_AUTH": "1"}
    with Stoker(tmp_path / "a", env) as stays, Stoker(tmp_path / "b", env) as dies:
        here = stays.start(models=models).openai("none")
        there = dies.start("--role", "gateway").openai("none")
        first = there.responses.create(**ASK)

        set_all(engines, token_rate=0.5)
        cancelled = there.responses.create(**ASK, background=True)
        until(lambda: total(engines, "open") == 1)
        assert here.responses.cancel(cancelled.id).status == "cancelled"
        until(lambda: total(engines, "aborted") == 1)

        left = there.responses.create(**ASK, background=True)
        with there.responses.create(**ASK, background=True, stream=True) as stream:
            events = [event for event, _ in zip(stream, range(5), strict=False)]
        dies.stop(signal.SIGKILL)
        # Other weights, so that the stream cannot be repeated.
        set_all(engines, token_rate=0, seed=1)
        assert ended(here, left.id).status == "completed"
        last = list(here.responses.retrieve(events[0].response.id, stream=True))[-1]
        assert (last.type, last.response.error.code) == ("response.failed", "stream_cut")

        set_all(engines, frozen=True)
        waiting = here.responses.create(**ASK, background=True)
        postgres.stop()
        try:
            set_all(engines, frozen=False)
            plain = here.responses.create(**ASK)
            assert (plain.status, plain.store) == ("completed", False)
            assert list(here.responses.create(**ASK, stream=True))[-1].response.store is False
            for needs_state in ({"previous_response_id": first.id}, {"background": True}):
                with pytest.raises(openai.InternalServerError, match="cannot be used"):
                    here.responses.create(**ASK, **needs_state)
        finally:
            postgres.start()
        assert ended(here, waiting.id).output_text == plain.output_text
        until(lambda: here.responses.create(**ASK, previous_response_id=first.id).store)


def test_the_leader_removes_what_has_expired(stoker, models, engines):
    client = stoker.start(models=models, env={"STOKER_KEEP_RESPONSES": "1s"}).openai()
    response = client.responses.create(**ASK)
    assert response.store
    database = Database(stoker.home / "stoker.db")

    def swept():
        with database.read() as conn:
            return not conn.scalar(sa.select(sa.func.count()).select_from(responses))

    until(swept)
    database.close()
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
