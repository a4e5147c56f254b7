"""A map that forgets."""

from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    """Holds at least the last `size` keys put, and at most twice that.

    Dropping a whole generation at once spares every lookup the upkeep of an LRU order.
    """

    __slots__ = ("_new", "_old", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self._new: dict[int, V] = {}
        self._old: dict[int, V] = {}

    def get(self, key: int) -> V | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: int, value: V) -> None:
        if len(self._new) >= self.size:
            self._old, self._new = self._new, {}
        self._new[key] = value
