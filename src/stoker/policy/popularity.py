"""Which shared prefix a conversation belongs to, and over how many homes that prefix is spread."""

import math
from typing import Final

from xxhash import xxh3_64_intdigest as digest

from stoker.policy.affinity import Affinity
from stoker.policy.recent import Recent

# Prefixes are compared at these lengths: 256, 384, 512, 768 and so on, in bytes.
_LENGTHS: Final = tuple((256 + 128 * (step % 2)) << (step // 2) for step in range(64))
# Counts fade over this many conversations per replica.
_MEMORY: Final = 128
# Homes multiply in large steps, since each step is a chance for two gateways to disagree.
_STEP: Final = 8
# Conversations that a prefix must have had before it is spread, on a busy fleet and on an idle one.
_FEWEST, _FEWEST_IDLE = 8, 32


class Popularity:
    """Counts of recent conversations by prefix.

    Gateways see samples of the same traffic, so their counts agree without being shared.
    """

    def __init__(self) -> None:
        self._clock = 0
        # By prefix: its faded count, when that was taken, and its number of homes.
        self._prefixes = Recent[tuple[float, int, int]](0)
        self.resize(2)

    def resize(self, replicas: int) -> None:
        self._prefixes.size = 2048 + 64 * replicas
        self._window = _MEMORY * replicas
        # The larger the fleet, the further its unluckiest replica lies from the mean, so the
        # smaller the part of one replica's load that a single home may carry.
        self._homes = replicas * min(2 * math.log(replicas), 8)

    def home(self, affinity: Affinity, new: bool, busy: bool) -> int:
        """A number that is the same for conversations that should share a replica.

        It names the shortest prefix that is not popular. Past a popular one, it names one of that
        prefix's homes, so that only those need to cache it.
        """
        opening, prompt = affinity.opening, memoryview(affinity.prompt)
        self._clock += new
        # A few hundred bytes in common mean little for a long opening.
        step = 0 if opening < 2048 else 4 if opening < 8192 else 8
        shared = start = homes = 0
        rest = affinity.conversation
        while (end := _LENGTHS[step]) < opening:
            prefix = digest(prompt[start:end], shared)
            spread = self._count(prefix, new, busy)
            if spread == 1:
                rest = prefix
                break
            shared, homes, start = prefix, spread, end
            step += 1
        return digest(b"home", shared + rest % homes) if homes else rest

    def _count(self, prefix: int, new: bool, busy: bool) -> int:
        count, then, homes = self._prefixes.get(prefix) or (0.0, self._clock, 1)
        if not new:
            return homes
        count = count * math.exp((then - self._clock) / self._window) + 1
        if homes > 1 or count >= (_FEWEST if busy else _FEWEST_IDLE):
            total = self._window * -math.expm1(-self._clock / self._window)
            needed = min(self._homes * count / total, count / 4)
            if needed > homes:
                homes *= _STEP
            elif needed * 3 * _STEP < homes:
                homes //= _STEP
        self._prefixes.put(prefix, (count, self._clock, homes))
        return homes
