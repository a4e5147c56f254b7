"""Two one-sided tests that assume no distribution. Each returns a p-value."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def more_often(hits: int, trials: int, other_hits: int, other_trials: int) -> float:
    """Fisher's exact test that the first rate is the higher. Gives 1 where it plainly is not."""
    if hits * other_trials <= other_hits * trials:
        return 1.0
    total = hits + other_hits
    term = math.exp(
        _log_choose(trials, hits)
        + _log_choose(other_trials, other_hits)
        - _log_choose(trials + other_trials, total)
    )
    tail = term
    for count in range(hits, min(trials, total)):
        term *= (trials - count) * (total - count)
        term /= (count + 1) * (other_trials - total + count + 1)
        tail += term
        if term <= tail * 1e-12:
            break
    return min(1.0, tail)


def tends_higher(values: Sequence[float], others: Sequence[float]) -> float:
    """The Mann-Whitney test. It reads only ranks, so a long tail cannot sway it.

    The normal approximation overstates small p-values of small samples, which errs toward 1.
    """
    n, m = len(values), len(others)
    if not n or not m:
        return 1.0
    ordered = sorted(others)
    wins = sum(bisect_left(ordered, value) + bisect_right(ordered, value) for value in values) / 2
    z = (wins - 0.5 - n * m / 2) / math.sqrt(n * m * (n + m + 1) / 12)
    return math.erfc(z / math.sqrt(2)) / 2


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
