"""POST /v1/responses, as plain ASGI like the other inference routes."""

from collections.abc import AsyncIterator

from stoker.api.errors import error_event
from stoker.api.openai.app import UNBUFFERED, WrongMethod
from stoker.api.openai.asgi import (
    ClientLeft,
    Header,
    Receive,
    Scope,
    Send,
    Watchers,
    read_body,
    refuse,
    respond,
)
from stoker.gateway import Gateway
from stoker.gateway.calls import EVENTS, Stream
from stoker.gateway.routes import RESPONSES
from stoker.responses.creating import Responses
from stoker.spec.errors import StokerError
from stoker.spec.settings import Settings


class Create:
    path = RESPONSES.path

    def __init__(self, responses: Responses, gateway: Gateway, settings: Settings) -> None:
        self._responses = responses
        self._gateway = gateway
        self._settings = settings
        self._watchers = Watchers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, call = dict(scope["headers"]), None
        try:
            call = self._gateway.receive(self.path, headers)
            call.model, call.on_wait = scope.get("model"), self._watchers.watch_now
            if scope["method"] != "POST":
                raise WrongMethod(f"{self.path} takes POST, not {scope['method']}.")
            call.body = await read_body(receive, headers, self._settings)
            with self._watchers.over(receive):
                async with self._responses.create(call) as stream:
                    await _answer(stream, [(b"x-request-id", call.request_id.encode())], send)
        except StokerError as error:
            request_id = call.request_id if call else self._gateway.new_request_id()
            await refuse(send, error, [(b"x-request-id", request_id.encode())])
        except ClientLeft:
            pass


async def ending_well(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A failure becomes the stream's last event."""
    try:
        async for chunk in chunks:
            yield chunk
    except StokerError as error:
        yield error_event(error, named=True)


async def _answer(stream: Stream, marks: list[Header], send: Send) -> None:
    if stream.replica:
        marks.append((b"x-stoker-replica", stream.replica.encode()))
    if not stream.content_type.startswith(EVENTS):
        return await respond(send, stream.status, await anext(stream.chunks), marks)
    head = [(b"content-type", stream.content_type), *marks, *UNBUFFERED]
    await send({"type": "http.response.start", "status": stream.status, "headers": head})
    async for chunk in ending_well(stream.chunks):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
    return None
