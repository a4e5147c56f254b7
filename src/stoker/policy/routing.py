"""Which replica of one release gets a request: the one that has its prefix, unless overloaded."""

import math
from array import array
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Final, Generic, Protocol, TypeVar

from xxhash import xxh3_64_intdigest as digest

from stoker.policy.affinity import Affinity
from stoker.policy.popularity import Popularity
from stoker.policy.recent import Recent
from stoker.policy.seats import EMPTY, SEATS, seat

# In the long run a replica gets at most this multiple of an even share of the requests. It may
# run ahead of that by _DEBT requests, and save up _CREDIT.
_SHARE: Final = 1.08
_DEBT: Final = 100.0
_CREDIT: Final = 20.0
# Requests that a sticky key may pile on its replica beyond the usual bound.
_STICKY: Final = 32
# A request has this many replicas of its own to try, the same on every gateway.
_CHOICES: Final = 6
_SAMPLE: Final = 16


class Target(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def in_flight(self) -> int: ...


T = TypeVar("T", bound=Target)


@dataclass(slots=True)
class _Member(Generic[T]):
    target: T
    debt: float = 0.0
    settled: float = 0.0


class Router(Generic[T]):
    """Hashing decides, so that gateways agree; what one gateway has seen only corrects it."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Member[T]] = {}
        self._members: list[_Member[T]] = []
        self._seats: array[int] | None = None
        self._popularity = Popularity()
        # By conversation: where its last turn went, and how long that prompt was.
        self._turns = Recent[tuple[str, int]](0)
        # The requests that each replica has been entitled to so far.
        self._allowance = 0.0
        self._luck = 0.0
        self._cursor = 0

    def update(self, targets: Iterable[T]) -> None:
        before, self._by_id = self._by_id, {}
        for target in sorted(targets, key=lambda target: target.id):
            member = before.get(target.id) or _Member(target, settled=self._allowance)
            member.target = target
            self._by_id[target.id] = member
        self._members = list(self._by_id.values())
        if before.keys() != self._by_id.keys() and (count := len(self._members)):
            self._seats = None
            self._popularity.resize(count)
            self._turns.size = 4096 + 32 * count
            # In standard deviations, how far chance alone puts the busiest replica above the mean.
            self._luck = math.sqrt(2 * math.log(count) * (1 - 1 / count))

    def choose(
        self, affinity: Affinity, in_flight: int, limit: int, avoid: Container[T] = ()
    ) -> T | None:
        """A replica with fewer than `limit` in flight, or None if all are full or avoided.

        `in_flight` is the sum over the targets.
        """
        count = len(self._members)
        if count <= 1:
            return self._emptiest(limit, avoid)
        mean = in_flight / count
        slack = self._luck * (math.sqrt(mean) + 1)
        bound = max(1.25 * mean, mean + slack)
        self._allowance += _SHARE / count
        conversation, length = affinity.conversation, len(affinity.prompt)

        if affinity.sticky:
            target = self._hashed(conversation, None, min(limit, bound + _STICKY), avoid)
            return target or self._emptiest(limit, avoid)

        target = None
        last = self._turns.get(conversation)
        if last and length > last[1] and affinity.follows(last[1]):
            # Moving this one would cost its whole history, so others give way first.
            member = self._by_id.get(last[0])
            if member and self._takes(member, _DEBT, min(limit, bound + slack), avoid):
                target = member.target
        if target is None:
            home = self._popularity.home(affinity, last is None, mean >= 1)
            target = self._hashed(home, conversation, min(limit, bound), avoid)
            target = target or self._emptiest(limit, avoid)
        if target is not None:
            self._turns.put(conversation, (target.id, length))
        return target

    def _hashed(self, home: int, rank: int | None, bound: float, avoid: Container[T]) -> T | None:
        seats = self._seats
        if seats is None:
            seats = self._seats = seat(list(self._by_id))
        for _ in range(_CHOICES):
            while (index := seats[home % SEATS]) == EMPTY:
                home = digest(b"next", home)
            # A replica in debt turns conversations away in an order that their hashes fix, so all
            # gateways move the same ones, and move them for more than one turn.
            tolerated = math.inf if rank is None else _DEBT * (rank >> 32) / 2**32
            member = self._members[index]
            if self._takes(member, tolerated, bound, avoid):
                return member.target
            home = digest(b"next", home)
            rank = rank and digest(b"next", rank)
        return None

    def _takes(
        self, member: _Member[T], tolerated: float, bound: float, avoid: Container[T]
    ) -> bool:
        """Whether a replica accepts a request. If so, it is charged for it."""
        in_flight = member.target.in_flight
        if in_flight >= bound or member.target in avoid:
            return False
        debt = max(-_CREDIT, member.debt - (self._allowance - member.settled))
        if debt > tolerated and in_flight:
            return False
        member.debt, member.settled = min(debt, _DEBT) + 1, self._allowance
        return True

    def _emptiest(self, limit: int, avoid: Container[T]) -> T | None:
        """The least loaded of the next few replicas. It looks further only if none is free."""
        members, best = self._members, None
        self._cursor += 1
        for offset in range(len(members)):
            target = members[(self._cursor + offset) % len(members)].target
            if target.in_flight < limit and target not in avoid:
                best, limit = target, target.in_flight
            if best is not None and offset >= _SAMPLE:
                self._cursor += offset
                break
        return best
