"""Checks a second run of an Anthropic message against the events that were sent."""

from collections.abc import Hashable
from typing import Final

from stoker.gateway.replay import Diverged, Event, Marks, Owed

# By the type of a delta, the field that holds its text.
_TEXTS: Final = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}


class BlocksReplay:
    """A message's and a tool call's ids come once, at their start, so none needs renaming."""

    def __init__(self, sent: list[Event]) -> None:
        self._owed = Owed()
        self._marks = Marks()
        for event in sent:
            if field := _text_field(event):
                self._owed.add(_place(event), event["delta"][field])
            elif event.get("type") != "ping":
                self._marks.add(_place(event), event)

    def __call__(self, event: Event) -> list[Event | None]:
        place = _place(event)
        if field := _text_field(event):
            event["delta"][field] = self._owed.pay(place, event["delta"][field])
            if not event["delta"][field]:
                return []
        elif (first := self._marks.take(place)) is not None:
            if _block(first) != _block(event):
                raise Diverged
            return []
        if (self._owed or self._marks) and event.get("type") != "ping":
            raise Diverged
        return [event]


def _text_field(event: Event) -> str | None:
    if not isinstance(delta := event.get("delta"), dict):
        return None
    field = _TEXTS.get(delta.get("type", ""))
    return field if isinstance(delta.get(field), str) else None


def _place(event: Event) -> Hashable:
    return event.get("type"), event.get("index"), _text_field(event)


def _block(event: Event) -> Hashable:
    block = event.get("content_block") or {}
    return block.get("type"), block.get("name")
