"""How many replicas a model should have."""

import math
from collections import deque
from typing import Final

from stoker.spec.model import Replicas
from stoker.spec.table import ModelLoad

HOLD: Final = 300.0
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
        while len(peaks) > 1 and now - peaks[0][0] >= min(HOLD, bounds.idle):
            peaks.popleft()
        return min(bounds.max, max(bounds.min, peaks[0][1], self._awake))

    def yielded(self) -> None:
        """Replicas were taken for another model. Only new work may ask for them back."""
        self._peaks.clear()
        self._awake = False
