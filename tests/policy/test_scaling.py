import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import scaling_sim
from stoker.policy.scaling import Scaler
from stoker.spec.model import Replicas
from stoker.spec.table import ModelLoad

BOUNDS = Replicas(min=0, max=8, target=10, idle=600)


def test_it_scales_up_at_once_and_does_not_ask_again_for_what_is_starting():
    scaler, load = Scaler(1, 0), ModelLoad(running=10, queued=25)
    assert [scaler.wanted(load, BOUNDS, 1, now) for now in range(60)] == [4] * 60


def test_it_scales_down_slowly_and_to_zero_only_after_idle():
    scaler = Scaler(4, 0)
    scaler.wanted(ModelLoad(running=40), BOUNDS, 4, 0)
    wanted = [scaler.wanted(ModelLoad(), BOUNDS, 4, now) for now in (149, 150, 599, 600)]
    assert wanted == [4, 1, 1, 0]


def test_replicas_that_were_slow_to_start_are_kept_longer():
    scaler = Scaler(1, 0)
    for now, ready in (0, 1), (200, 2), (201, 4):
        scaler.wanted(ModelLoad(running=40), BOUNDS, ready, now)
    assert [scaler.wanted(ModelLoad(), BOUNDS, 4, now) for now in (700, 701)] == [4, 1]


def test_requests_that_came_and_went_between_two_looks_count_as_use():
    scaler = Scaler(1, 0)
    wanted = [scaler.wanted(ModelLoad(requests=now), BOUNDS, 1, now) for now in range(0, 2000, 100)]
    assert set(wanted) == {1}


def test_a_model_at_zero_stays_there_until_it_has_work():
    scaler = Scaler(0, 0)
    assert scaler.wanted(ModelLoad(requests=9), BOUNDS, 0, 1) == 0
    assert scaler.wanted(ModelLoad(queued=1, requests=10), BOUNDS, 0, 2) == 1


@pytest.mark.parametrize(("rows", "replicas"), [(1, 1), (50, 1), (100_000, 8)])
def test_a_batchs_backlog_is_demand(rows, replicas):
    assert Scaler(0, 0).wanted(ModelLoad(backlog=rows), BOUNDS, 0, 0) == replicas


def test_a_model_that_gave_way_does_not_ask_for_its_replicas_back():
    scaler = Scaler(3, 0)
    scaler.yielded()
    assert scaler.wanted(ModelLoad(), BOUNDS, 0, 1) == 0


@given(st.integers(0, 3), st.lists(st.tuples(st.integers(0, 99), st.integers(0, 400)), min_size=1))
def test_the_count_covers_the_work_within_the_bounds(least, steps):
    bounds, scaler, now, ready = Replicas(min=least, max=5, target=10), Scaler(9, 0), 0, 0
    for work, seconds in steps:
        now += seconds
        ready = scaler.wanted(ModelLoad(queued=work), bounds, ready, now)
        assert least <= ready <= 5
        assert ready == 5 or ready * 10 >= work
    assert scaler.wanted(ModelLoad(), bounds, ready, now + bounds.idle) == least


@pytest.mark.slow
def test_a_bursty_day_costs_less_than_with_fixed_delays_and_waits_no_longer():
    day = scaling_sim.traffic(seed=1, peak=3)
    ours = scaling_sim.simulate(Scaler(1, 0), day)
    theirs = scaling_sim.simulate(scaling_sim.Delayed(30), day)
    assert ours["replica-hours"] < theirs["replica-hours"]
    assert ours["p99 wait s"] <= theirs["p99 wait s"]
