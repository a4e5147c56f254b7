"""How many replicas a model should have."""

import math
from collections import deque
from typing import Final

from stoker.spec.model import Replicas
from stoker.spec.table import ModelLoad

# A replica that is no longer needed is kept for this many times as long as it would take to get
# it back, and a start is taken to last at least a minute.
_HOLD: Final = 2.5
_QUICKEST_START: Final = 60.0
# A start takes long, so batch rows earn a replica only if they would fill it this many times.
_ROUNDS: Final = 8


def replicas_needed(load: ModelLoad, bounds: Replicas) -> int:
    """Enough replicas to hold each at its target now, within the bounds."""
    work = load.running + load.queued + load.backlog / _ROUNDS
    return min(bounds.max, max(bounds.min, math.ceil(work / bounds.target)))


class Scaler:
    """One model's recent needs. It wants the highest of them."""

    def __init__(self, replicas: int, now: float) -> None:
        """`replicas` is how many run or start already: a new controller lets them be at first."""
        self.last_used = now
        self._requests: int | None = None
        self._awake = replicas > 0
        self._peaks = deque([(now, replicas)])
        self._start_seconds = 0.0
        # While short of replicas: since when, and how many were ready then.
        self._short: tuple[float, float] | None = None

    def wanted(self, load: ModelLoad, bounds: Replicas, ready: int, now: float) -> int:
        """The count to have, starting replicas included. `load` is the sum over all gateways."""
        served = self._requests is not None and load.requests > self._requests
        self._requests = load.requests
        if served or load.running or load.queued or load.backlog:
            self.last_used, self._awake = now, True
        elif now - self.last_used >= bounds.idle:
            self._awake = False

        need = replicas_needed(load, bounds)
        peaks = self._peaks
        while peaks and peaks[-1][1] <= need:
            peaks.pop()
        peaks.append((now, need))
        hold = min(bounds.idle, _HOLD * max(self._start_seconds, _QUICKEST_START))
        while len(peaks) > 1 and now - peaks[0][0] >= hold:
            peaks.popleft()
        wanted = min(bounds.max, max(bounds.min, peaks[0][1], int(self._awake)))
        self._time_starts(wanted, ready, now)
        return wanted

    def yielded(self) -> None:
        """Replicas were taken for another model. Only new work may ask for them back."""
        self._peaks.clear()
        self._awake = False

    def _time_starts(self, wanted: int, ready: int, now: float) -> None:
        if self._short is None:
            self._short = (now, ready) if ready < wanted else None
        elif ready > self._short[1]:
            self._start_seconds = now - self._short[0]
            # Those still to come were asked for at unknown times, so they are not timed.
            self._short = (now, math.inf) if ready < wanted else None
        elif ready >= wanted:
            self._short = None
