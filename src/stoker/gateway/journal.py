"""The events that a client has been sent, kept small and decoded only if the stream is cut."""

import zlib
from collections.abc import Iterator
from typing import Final

from stoker.gateway.bodies import decode
from stoker.gateway.replay import Event

# Events repeat one another, so a fold shrinks them some twenty times.
_FOLD: Final = 1 << 13


class Journal:
    __slots__ = ("_folded", "_open", "room")

    def __init__(self, limit: int) -> None:
        # Negative once the stream has outgrown the limit, and nothing is kept.
        self.room = limit
        self._folded: list[bytes] = []
        self._open = bytearray()

    def add(self, events: bytes) -> None:
        self._open += events
        if len(self._open) > _FOLD:
            self.room -= len(self._open)
            if self.room < 0:
                self._folded.clear()
            else:
                # A long prompt's ids hardly shrink, and would hold up the event loop.
                level = 1 if len(self._open) < 16 * _FOLD else 0
                self._folded.append(zlib.compress(self._open, level))
            self._open = bytearray()

    def events(self) -> list[Event] | None:
        """None if the stream has outgrown the limit."""
        if len(self._open) > self.room:
            return None
        return list(events_in(b"".join([*map(zlib.decompress, self._folded), self._open])))


def events_in(data: bytes) -> Iterator[Event]:
    for block in data.split(b"\n\n"):
        if payload := payload_of(block):
            yield decode(payload)


def payload_of(block: bytes) -> bytes | None:
    """An event's data, or None for a comment."""
    lines = [line[5:].strip() for line in block.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) or None
