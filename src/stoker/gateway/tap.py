"""Turns an engine's bytes into whole events for the client, and notes what they say. No I/O."""

import re
from functools import partial
from typing import Any, Final

import msgspec

from stoker.gateway.bodies import decode, encode
from stoker.gateway.dialects import Dialect, Filter
from stoker.gateway.journal import Journal, events_in, payload_of
from stoker.gateway.metering import Counts, counts_of
from stoker.gateway.replay import Event
from stoker.gateway.replies import with_both_names
from stoker.gateway.request import Request
from stoker.gateway.routes import CHAT

_END: Final = b"\n\n"
# Token ids are asked for in case of a cut, and a client that did not ask does not get them.
_without_ids: Final = partial(re.compile(rb'token_ids": ?\[[^\]]*\]').sub, b'token_ids":null')


class Tap:
    def __init__(self, request: Request, dialect: Dialect, limit: int) -> None:
        self.dialect = dialect
        self.journal = Journal(limit)
        # Events passed on, those with output among them, and the choices that have finished.
        self.events = self.outputs = self.finishes = 0
        self.usage: dict[str, Any] = {}
        self.wants_usage = not dialect.closing or request.stream_options.get("include_usage")
        self._name = request.name
        self._request = request
        self._chat = request.route is CHAT
        self._last = b""
        self.begin([])

    def begin(self, filters: list[Filter]) -> None:
        """Start on an attempt's reply."""
        # The engine has marked the end, has said what went wrong, or has done either.
        self.ended = False
        self.fault: Any = None
        self.over = False
        self._filters = filters
        self._pending = b""
        self._renaming: tuple[bytes, bytes] | None = None
        self._learned = self._direct = False

    def feed(self, data: bytes) -> bytes:
        if self._direct and data.endswith(_END):
            count = data.count(self.dialect.marker)
            if count == data.count(_END):
                self.events += count
                self.outputs += count
                self._last = data
                return self._emit(data)
        return self._examine(data)

    def add(self, event: Event) -> bytes:
        """Pass on an event of the gateway's own."""
        kept = self._note(event)
        return self._emit(self.dialect.encode(event) + _END) if kept else b""

    def counts(self) -> Counts | None:
        """The engine's own count, if it has given one."""
        # Usage may have come on an event that was not decoded.
        if self._last and b'"usage"' in self._last:
            for event in events_in(self._last):
                self.usage = event.get("usage") or self.usage
        return counts_of(self.usage) if self.usage else None

    def reread(self) -> list[Event]:
        """The events sent. Those passed on unread may have held usage, or one choice's finish."""
        if (events := self.journal.events()) is None:
            return []
        self.finishes = sum(map(self.dialect.finishes, events))
        if not self.counts():
            for event in events:
                if isinstance(usage := event.get("usage"), dict):
                    self.usage = usage
        return events

    def _emit(self, data: bytes) -> bytes:
        self.journal.add(data)
        if self._renaming:
            data = data.replace(*self._renaming)
        if self._request.ids_added:
            data = _without_ids(data)
        return with_both_names(data) if self._chat else data

    def _examine(self, data: bytes) -> bytes:
        *blocks, self._pending = (self._pending + data).replace(b"\r\n", b"\n").split(_END)
        kept: list[bytes] = []
        for block in blocks:
            if self.over:
                break
            if self._learned and not self._filters and block.find(self.dialect.marker) >= 0:
                self.events += 1
                self.outputs += 1
                self._last = block
                kept.append(block)
                continue
            try:
                kept += self._read(block)
            except (msgspec.DecodeError, UnicodeError, AttributeError, TypeError, RecursionError):
                self.fault = "It sent an event that cannot be read"
            self.over = self.ended or self.fault is not None
        self._direct = self._learned and not (self._filters or self._pending)
        return self._emit(_END.join(kept) + _END) if kept else b""

    def _read(self, block: bytes) -> list[bytes]:
        payload = payload_of(block)
        if payload is None:
            # A comment keeps a connection alive. Before the first event it would rule out a retry.
            return [block] if self.events and block else []
        if payload == b"[DONE]":
            self.ended = True
            return []
        event = decode(payload if self._filters else _without_ids(payload))
        if error := self.dialect.error(event):
            self.fault = error
            return []
        if not self._filters:
            return [self._learn(event, block)] if self._note(event) else []
        return [
            self._learn(each, self.dialect.encode(each))
            for each in self._filtered(event)
            if self._note(each)
        ]

    def _filtered(self, event: Event) -> list[Event]:
        events = [event]
        for apply in self._filters:
            results = [result for each in events for result in apply(each)]
            self.ended |= None in results
            events = [result for result in results if result is not None]
        return events

    def _note(self, event: Event) -> bool:
        """Returns whether the client gets the event."""
        dialect = self.dialect
        is_output = dialect.is_output(event)
        if isinstance(usage := dialect.subject(event).get("usage"), dict):
            self.usage |= usage
            self._last = b""
            if not (is_output or self.wants_usage):
                return False
        self.events += 1
        self.outputs += is_output
        if finishes := dialect.finishes(event):
            self.finishes += finishes
            self.ended |= not dialect.closing
        return True

    def _learn(self, event: Event, block: bytes) -> bytes:
        """Find how this engine writes the model's name, to replace it without decoding."""
        name = self.dialect.subject(event).get("model")
        if name and not self._renaming and name != self._name:
            pattern = rb'"model":\s*"[^"\\]*(?:\\.[^"\\]*)*"'
            for written in re.findall(pattern, block):
                if decode(written.partition(b":")[2]) == name:
                    self._renaming = written, b'"model":' + encode(self._name)
        self._learned = self._learned or bool(name) or self.dialect.is_output(event)
        return block
