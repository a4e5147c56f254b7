"""Where requests wait for a replica: bounded, fair between keys, interactive before batch."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from stoker.spec.errors import Unavailable

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Ticket(Generic[T]):
    item: T
    lane: Hashable
    key: Hashable
    size: int
    batch: bool


@dataclass(slots=True)
class _Holding(Generic[T]):
    """What one key has waiting in one lane, oldest first."""

    tickets: OrderedDict[Ticket[T], None] = field(default_factory=OrderedDict)
    size: int = 0


class FairQueue(Generic[T]):
    """One gateway's waiters. A lane holds those who wait for the same replicas."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.max_count = max_count
        self.max_bytes = max_bytes
        self.count = 0
        self.size = 0
        # By lane and class, the keys in the order of their turns.
        self._turns: dict[tuple[Hashable, bool], OrderedDict[Hashable, _Holding[T]]] = {}
        self._depth: dict[Hashable, int] = {}

    def depth(self, lane: Hashable) -> int:
        return self._depth.get(lane, 0)

    def push(
        self, item: T, lane: Hashable, key: Hashable, size: int, batch: bool = False
    ) -> tuple[Ticket[T], list[T]]:
        """Add a waiter. Also returns those who lost their place to it, and must be refused.

        When the queue is full, the newest waiters of whoever holds the most give way, batch work
        first. If nobody holds more than the newcomer would, it raises `full()` and nothing changes.
        """
        ticket = Ticket(item, lane, key, size, batch)
        crowded = self.count >= self.max_count or self.size + size > self.max_bytes
        displaced = self._displaced_by(ticket) if crowded else []
        for other in displaced:
            self.remove(other)
        turns = self._turns.setdefault((lane, batch), OrderedDict())
        holding = turns.get(key) or turns.setdefault(key, _Holding())
        holding.tickets[ticket] = None
        self._account(holding, ticket, 1)
        return ticket, [other.item for other in displaced]

    def pop(self, lane: Hashable, ready: Callable[[T], bool] | None = None) -> T | None:
        """Take the waiter whose turn it is, passing over those that are not `ready`."""
        for batch in (False, True):
            turns = self._turns.get((lane, batch))
            if turns is None:
                continue
            for key, holding in turns.items():
                for ticket in holding.tickets:
                    if ready is None or ready(ticket.item):
                        turns.move_to_end(key)
                        self.remove(ticket)
                        return ticket.item
        return None

    def remove(self, ticket: Ticket[T]) -> None:
        """Forget a waiter, if it is still here."""
        place = ticket.lane, ticket.batch
        turns = self._turns.get(place)
        if not turns or not (holding := turns.get(ticket.key)) or ticket not in holding.tickets:
            return
        del holding.tickets[ticket]
        self._account(holding, ticket, -1)
        if not holding.tickets:
            del turns[ticket.key]
            if not turns:
                del self._turns[place]

    def full(self) -> Unavailable:
        return Unavailable(
            f"The gateway's queue is full: it holds at most {self.max_count:,} waiting requests "
            f"and {self.max_bytes:,} bytes of them. Try again shortly, or add replicas.",
            code="queue_full",
            retry_after=1,
        )

    def _account(self, holding: _Holding[T], ticket: Ticket[T], sign: int) -> None:
        holding.size += sign * ticket.size
        self.size += sign * ticket.size
        self.count += sign
        if depth := self._depth.pop(ticket.lane, 0) + sign:
            self._depth[ticket.lane] = depth

    def _displaced_by(self, ticket: Ticket[T]) -> list[Ticket[T]]:
        """Holdings are weighed in whatever has run out: bytes, or else places."""
        excess = self.size + ticket.size - self.max_bytes
        weight = ticket.size if excess > 0 else 1
        holdings = []
        by_key: dict[tuple[Hashable, bool], int] = {}
        in_lane = 0
        for (lane, batch), turns in self._turns.items():
            for key, holding in turns.items():
                held = holding.size if excess > 0 else len(holding.tickets)
                by_key[key, batch] = by_key.get((key, batch), 0) + held
                holdings.append((key, batch, held, holding))
                if (lane, key, batch) == (ticket.lane, ticket.key, ticket.batch):
                    in_lane = held
        own = ticket.key, ticket.batch
        claim = ticket.batch, by_key.get(own, 0) + weight

        displaced, freed = [], 0
        holdings.sort(key=lambda entry: (entry[1], by_key[entry[:2]], entry[2]))
        for key, batch, held, holding in reversed(holdings):
            for other in reversed(holding.tickets):
                # One key's models are rivals too: all callers without a key count as one key.
                mine = (key, batch) == own
                if held <= in_lane + weight if mine else (batch, by_key[key, batch]) <= claim:
                    break
                displaced.append(other)
                freed += other.size
                if freed >= excess:
                    return displaced
                held -= other.size
                by_key[key, batch] -= other.size
        raise self.full()


def batch_limit(max_concurrent: int, interactive: bool, shared: int | None = None) -> int:
    """How full batch work may make a replica.

    A running row is never interrupted, so some room is always kept for a request that arrives,
    and more while `interactive` requests have been seen lately: then the limit is `shared`.
    """
    alone = max(1, max_concurrent - math.ceil(max_concurrent / 16))
    return min(alone, shared or max(1, max_concurrent * 3 // 4)) if interactive else alone
