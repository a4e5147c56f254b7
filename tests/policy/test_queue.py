import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.policy.queue import FairQueue, batch_limit
from stoker.spec.errors import Unavailable


def drain(queue, lane="m"):
    return list(iter(lambda: queue.pop(lane), None))


def test_keys_take_turns_and_batch_work_goes_last():
    queue = FairQueue(100, 100)
    queue.push("row", "m", "b", 1, batch=True)
    for item in ("a1", "a2", "a3", "b1", "c1", "b2"):
        queue.push(item, "m", item[0], 1)
    queue.push("elsewhere", "other", "a", 1)
    assert drain(queue) == ["a1", "b1", "c1", "a2", "b2", "a3", "row"]


def test_a_waiter_that_is_not_ready_keeps_its_place_and_blocks_nobody():
    queue = FairQueue(100, 100)
    for item in ("first", "second", "third"):
        queue.push(item, "m", "a", 1)
    assert queue.pop("m", lambda item: item != "first") == "second"
    assert drain(queue) == ["first", "third"]


@pytest.mark.parametrize("limits", [(10, 10_000), (10_000, 100)])
def test_one_key_cannot_fill_the_queue_against_another(limits):
    queue = FairQueue(*limits)
    for number in range(10):
        queue.push(f"a{number}", "m", "a", 10)
    with pytest.raises(Unavailable, match="10,000") as refusal:
        queue.push("more", "m", "a", 10)
    assert refusal.value.retry_after
    displaced = [queue.push("b", "m", "b", 10)[1] for _ in range(5)]
    assert displaced == [["a9"], ["a8"], ["a7"], ["a6"], ["a5"]]
    with pytest.raises(Unavailable):
        queue.push("b", "m", "b", 10)


def test_a_key_gains_no_room_by_calling_many_models():
    queue = FairQueue(10, 1000)
    for model in range(10):
        queue.push(model, model, "a", 1)
    assert queue.push("b", "m", "b", 1)[1] == [9]
    with pytest.raises(Unavailable):
        queue.push("more", "another", "a", 1)


def test_a_model_that_is_stuck_leaves_room_for_the_same_keys_other_models():
    queue = FairQueue(10, 1000)
    for number in range(10):
        queue.push(number, "stuck", None, 1)
    assert queue.push("other", "m", None, 1)[1] == [9]


def test_batch_work_gives_way_and_never_displaces_a_client():
    queue = FairQueue(3, 100)
    queue.push("row", "m", "b", 1, batch=True)
    queue.push("a1", "m", "a", 1)
    queue.push("a2", "m", "a", 1)
    assert queue.push("a3", "m", "a", 1)[1] == ["row"]
    with pytest.raises(Unavailable):
        queue.push("row", "m", "b", 1, batch=True)


pushes = st.tuples(st.sampled_from("mn"), st.sampled_from("abc"), st.integers(0, 60), st.booleans())


@given(st.lists(pushes | st.sampled_from("mn") | st.integers(0, 30), min_size=20, max_size=60))
def test_bounds_hold_and_every_waiter_leaves_exactly_once(steps):
    queue, tickets, waiting = FairQueue(6, 100), [], {}
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            with contextlib.suppress(Unavailable):
                ticket, displaced = queue.push(number, *step)
                tickets.append(ticket)
                waiting[number] = ticket
                for item in displaced:
                    del waiting[item]
        elif isinstance(step, str):
            if any(ticket.lane == step for ticket in waiting.values()):
                assert waiting.pop(queue.pop(step)).lane == step
        elif step < len(tickets):
            queue.remove(tickets[step])
            waiting.pop(tickets[step].item, None)
        assert queue.count == len(waiting) == queue.depth("m") + queue.depth("n") <= 6
        assert queue.size == sum(ticket.size for ticket in waiting.values()) <= 100
    assert sorted(drain(queue, "m") + drain(queue, "n")) == sorted(waiting)


@given(st.integers(2, 4096), st.none() | st.integers(1, 5000))
def test_batch_work_always_runs_and_always_leaves_room(slots, shared):
    assert 1 <= batch_limit(slots, True, shared) <= batch_limit(slots, False) < slots
