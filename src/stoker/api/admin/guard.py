"""The key and the body limit, ahead of routing, so that unknown paths under /admin have both."""

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.admin.failures import refusal
from stoker.api.admin.services import Services
from stoker.spec.errors import BadInput, StokerError, TooLarge


class Guard:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._gateway = services.gateway
        self._limit = services.settings.max_body
        self._too_large = f"The body is over the limit of {self._limit:,} bytes (max_body)."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not f"{scope['path']}/".startswith("/admin/"):
            return await self._app(scope, receive, send)
        try:
            self._check(scope)
        except StokerError as error:
            return await refusal(error)(scope, receive, send)
        return await self._app(scope, self._counting(receive), send)

    def _check(self, scope: Scope) -> None:
        self._gateway.authenticate_admin(scope["headers"])
        if int(Headers(scope=scope).get("content-length", 0)) > self._limit:
            raise TooLarge(self._too_large)
        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            raise BadInput("The address holds a NUL character, which no name has.")

    def _counting(self, receive: Receive) -> Receive:
        """A chunked body declares no length."""
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limit:
                # FastAPI would turn any other exception into a 400.
                raise HTTPException(TooLarge.status, self._too_large)
            return message

        return counting
