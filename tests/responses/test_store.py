import pytest
import sqlalchemy as sa

from stoker.spec.errors import NotFound
from stoker.store import responses


def add(conn, id, parent=None, life=60, earlier=()):
    output = [{"said": id}]
    document = {"id": id, "previous_response_id": parent, "status": "completed", "output": output}
    responses.add(conn, 0, document, list(earlier), [{"asked": id}], life)


def ids(conn):
    return set(conn.scalars(sa.select(responses.responses.c.id)))


def test_a_chain_lasts_as_long_as_its_newest_turn_and_no_longer(database):
    with database.write() as conn:
        for number in range(30):
            add(conn, f"r{number}", f"r{number - 1}" if number else None, life=-1)
        add(conn, "live", "r19")
        responses.add_events(conn, "r25", [{"sequence_number": 0}])

        assert responses.sweep(conn)
        assert not responses.sweep(conn)

        kept = [*(f"r{number}" for number in range(20)), "live"]
        assert ids(conn) == set(kept)
        assert responses.turns(conn, "live") == [(i, [{"asked": i}], [{"said": i}]) for i in kept]
        assert responses.events(conn, "r25") == []
        with pytest.raises(NotFound):
            responses.get(conn, "r19", None)
        responses.delete(conn, "live")
        assert ids(conn) == set()


def test_a_turn_whose_parent_went_while_it_ran_keeps_the_history_itself(database):
    with database.write() as conn:
        add(conn, "late", "gone", earlier=[{"asked": "gone"}])
        assert responses.turns(conn, "late")[0][1] == [{"asked": "gone"}, {"asked": "late"}]


def test_events_that_were_written_twice_are_read_once(database):
    events = [{"sequence_number": number} for number in range(5)]
    with database.write() as conn:
        for batch in (events[:1], events[1:3], events[1:3], events[1:]):
            responses.add_events(conn, "r", batch)
        assert responses.count_events(conn, "r") == 5
        for after in range(-1, 6):
            assert responses.events(conn, "r", after) == events[after + 1 :]
