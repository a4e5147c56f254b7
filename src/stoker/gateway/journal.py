"""The events that a client has been sent, kept small and decoded only if the stream is cut."""

import zlib
from collections.abc import Iterator
from typing import Final

import msgspec

from stoker.gateway.replay import Event
from stoker.gateway.shapes import check_shape
from stoker.spec.errors import EngineError

# Events repeat one another, so a fold shrinks them some twenty times.
_FOLD: Final = 1 << 13

_decode: Final = msgspec.json.Decoder(Event).decode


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

    @property
    def outgrown(self) -> bool:
        return len(self._open) > self.room

    def events(self) -> list[Event] | None:
        """None if the stream has outgrown the limit, or what was passed on unread is malformed."""
        if self.outgrown:
            return None
        try:
            events = list(events_in(b"".join([*map(zlib.decompress, self._folded), self._open])))
            for event in events:
                check_shape(event)
        except (EngineError, msgspec.ValidationError):
            return None
        return events


def events_in(data: bytes) -> Iterator[Event]:
    for block in data.split(b"\n\n"):
        if payload := payload_of(block):
            try:
                yield _decode(payload)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                raise EngineError("The engine sent an event that cannot be read.") from None


def payload_of(block: bytes) -> bytes | None:
    """An event's data, or None for a comment."""
    lines = [line[5:].strip() for line in block.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) or None
