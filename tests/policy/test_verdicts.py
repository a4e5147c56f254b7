import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rollout_sim import Release, roll_out
from stoker.policy.significance import more_often, tends_higher
from stoker.policy.verdicts import judge
from stoker.spec.table import Outcomes

counts = st.integers(0, 40)


@given(counts, counts, counts, counts)
def test_fishers_test_equals_the_sum_in_whole_numbers(a, b, c, d):
    ways = sum(math.comb(a + b, k) * math.comb(c + d, a + c - k) for k in range(a, a + c + 1))
    exact = ways / math.comb(a + b + c + d, a + c) if a * d > b * c else 1
    assert more_often(a, a + b, c, c + d) == pytest.approx(exact, rel=1e-6)


def test_the_rank_test_does_not_overstate_a_small_sample():
    exact = 1 / math.comb(12, 6)
    assert exact <= tends_higher(range(6, 12), range(6)) < 0.01
    assert tends_higher([1.0] * 50, [1.0] * 50) > 0.5


@given(counts, counts, st.lists(st.floats(0, 1e6), max_size=40), st.booleans())
def test_the_same_outcomes_are_never_worse(good, errors, latencies, final):
    outcomes = Outcomes(good + errors, errors, latencies)
    assert not judge(outcomes, outcomes, final=final).worse


def test_nothing_is_shown_without_requests_on_both_sides():
    failing = Outcomes(50, 25, [9.0] * 25)
    assert not judge(Outcomes(), failing).worse
    assert not judge(failing, Outcomes()).worse


def test_a_candidate_that_always_fails_is_caught_within_a_few_requests():
    [reason] = judge(Outcomes(40, 0, [0.1] * 40), Outcomes(4, 4)).reasons
    assert "4 of 4" in reason
    assert "0 of 40" in reason


def test_a_few_probes_show_a_gross_slowdown_at_the_last_look():
    old, new = Outcomes(8, 0, [0.01] * 8), Outcomes(8, 0, [0.05] * 8)
    assert not judge(old, new).worse
    [reason] = judge(old, new, final=True).reasons
    assert "50.0 ms" in reason


def test_a_slow_tail_is_caught_though_the_median_holds():
    usual = [0.01 + number / 60_000 for number in range(600)]
    tail = [seconds if number % 6 else 1.0 for number, seconds in enumerate(usual)]
    [reason] = judge(Outcomes(600, 0, usual), Outcomes(600, 0, tail)).reasons
    assert "100 of the candidate's 600" in reason


def test_heavy_traffic_does_not_make_a_trifle_a_rollback():
    old, new = Outcomes(10**6, 10_000, [1.0] * 600), Outcomes(10**6, 11_000, [1.1] * 600)
    assert not judge(old, new).worse


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "undone"), [(Release(), 0), (Release(errors=0.06), 60), (Release(slowdown=2), 60)]
)
def test_repeated_looks_tell_worse_releases_from_equal_ones(candidate, undone):
    rng = random.Random(1)
    assert sum(roll_out(candidate, rng)[0] for _ in range(60)) == undone
