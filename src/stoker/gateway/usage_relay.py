"""Streams of a model with `stream_usage`, which end as llm-on-ray's clients expect."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from stoker.gateway.dialects import CHOICES
from stoker.gateway.event_relay import EventRelay
from stoker.gateway.exchange import Exchange
from stoker.gateway.journal import events_in
from stoker.gateway.relay import Relays
from stoker.gateway.replay import Event
from stoker.gateway.routes import CHAT


class UsageRelay(EventRelay):
    """Usage comes unasked, and each event is a chunk: those clients take the last chunk but one."""

    def __init__(self, exchange: Exchange, relays: Relays) -> None:
        super().__init__(exchange, relays, CHOICES)
        self._asked, self._tap.wants_usage = self._tap.wants_usage, True

    async def _events(self, chunk: bytes) -> AsyncGenerator[bytes]:
        async with aclosing(super()._events(chunk)) as chunks:
            async for events in chunks:
                for event in events.split(b"\n\n")[:-1]:
                    yield self._with_a_choice(event) + b"\n\n"

    def _with_a_choice(self, block: bytes) -> bytes:
        """A client that did not ask for usage reads `choices[0]` of every event."""
        if self._asked or CHOICES.marker in block or b'"usage"' not in block:
            return block
        for event in events_in(block):
            if not event.get("choices"):
                nothing: Event = {"delta": {}} if self._request.route is CHAT else {"text": ""}
                choice = {"index": 0, **nothing, "logprobs": None, "finish_reason": None}
                return CHOICES.encode(event | {"choices": [choice]})
        return block
