import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.policy.limits import KeyLimiter
from stoker.spec.errors import RateLimited
from stoker.spec.keys import Key


def limiter(**limits):
    return KeyLimiter(Key(1, "team", "", **limits))


def refusal(limits, now, match):
    with pytest.raises(RateLimited, match=match) as raised:
        limits.admit(now)
    return raised.value.retry_after


@given(st.integers(1, 100))
def test_a_minutes_requests_may_come_at_once_and_retry_after_is_true(rpm):
    limits = limiter(rpm=rpm)
    for _ in range(rpm):
        limits.admit(0)
    limits.admit(refusal(limits, 0, "rpm"))


@given(st.integers(1, 20), st.lists(st.floats(0, 5), min_size=50, max_size=100))
def test_no_pattern_of_requests_beats_the_rate(rpm, gaps):
    limits, now = limiter(rpm=rpm), 0
    for gap in gaps:
        now += gap
        with contextlib.suppress(RateLimited):
            limits.admit(now)
    assert 1 <= limits.open <= rpm + rpm * now / 60 + 1e-6


def test_a_key_that_overdraws_tokens_waits_out_its_debt():
    limits = limiter(tpm=100)
    limits.admit(0)
    limits.finish(300, 0)
    assert refusal(limits, 0, "tpm") == 121
    refusal(limits, 119, "tpm")
    limits.admit(121)


def test_a_refused_request_is_not_counted():
    limits = limiter(rpm=2, concurrent=1)
    limits.admit(0)
    for _ in range(5):
        refusal(limits, 0, "1 concurrent")
    limits.finish(0, 0)
    limits.admit(0)


@pytest.mark.parametrize(
    ("limit", "elsewhere"), [("rpm", (5, 0, 0)), ("tpm", (0, 5, 0)), ("concurrent", (0, 0, 5))]
)
def test_other_gateways_count(limit, elsewhere):
    limits = limiter(**{limit: 5})
    limits.absorb(*elsewhere, 0)
    refusal(limits, 0, limit)
    limits.absorb(0, 0, 0, 60)
    limits.admit(60)
