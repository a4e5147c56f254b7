"""Which replica of one release gets a request: the one that has its prefix, unless overloaded."""

from array import array
from collections.abc import Container, Iterable
from typing import Generic, Protocol, TypeVar

from stoker.policy.affinity import Affinity
from stoker.policy.seats import EMPTY, SEATS, seat


class Target(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def in_flight(self) -> int: ...


T = TypeVar("T", bound=Target)


class Router(Generic[T]):
    def __init__(self) -> None:
        self._targets: list[T] = []
        self._seats: array[int] | None = None

    def update(self, targets: Iterable[T]) -> None:
        self._targets, self._seats = sorted(targets, key=lambda target: target.id), None

    def choose(
        self, affinity: Affinity, in_flight: int, limit: int, avoid: Container[T] = ()
    ) -> T | None:
        if not self._targets:
            return None
        if self._seats is None:
            self._seats = seat([target.id for target in self._targets])
        first = self._seats[affinity.conversation % SEATS]
        first = 0 if first == EMPTY else first
        for target in self._targets[first:] + self._targets[:first]:
            if target.in_flight < limit and target not in avoid:
                return target
        return None
