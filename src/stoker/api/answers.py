"""The gateway's replies decoded, for fronts that give them another shape."""

from collections.abc import AsyncIterator
from typing import Any, Final

import msgspec

from stoker.gateway.calls import EVENTS, Answer, Stream
from stoker.gateway.journal import payload_of
from stoker.gateway.replies import message_of
from stoker.spec.errors import EngineError

Document = dict[str, Any]

_decode: Final = msgspec.json.Decoder(Document).decode


def document_of(answer: Answer) -> Document:
    """The reply's object. An engine's refusal is raised, with its status and its message."""
    return _read(answer.status, answer.body)


async def events_of(stream: Stream) -> AsyncIterator[Document]:
    """The events of a chat or completion stream. A reply that came whole is its only event."""
    if stream.status >= 300 or not stream.content_type.startswith(EVENTS):
        yield _read(stream.status, b"".join([chunk async for chunk in stream.chunks]))
        return
    async for chunk in stream.chunks:
        for block in chunk.split(b"\n\n"):
            if (payload := payload_of(block)) and payload != b"[DONE]":
                yield _read(stream.status, payload)


def _read(status: int, body: bytes) -> Document:
    try:
        document = _decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise EngineError("The engine's reply is not a JSON object.") from None
    if status >= 300:
        refusal = EngineError(message_of(document))
        refusal.status = status if status >= 400 else refusal.status
        raise refusal
    return document
