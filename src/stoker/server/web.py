"""The HTTP side: plain ASGI for inference, FastAPI for the rest, under uvicorn."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stoker.api import admin, batches, dashboard, metrics
from stoker.api import responses as responses_api
from stoker.api.openai import OpenAIApp
from stoker.compat.llm_engine import routes as llm_engine
from stoker.compat.llm_on_ray import health as llm_on_ray
from stoker.compat.llm_on_ray.simple import SimpleApp
from stoker.control.logs import Logs
from stoker.control.operations import Operations
from stoker.gateway import Gateway
from stoker.responses.creating import Responses
from stoker.server.joining import JoiningProtocol
from stoker.server.premises import BACKLOG
from stoker.server.stopping import Stop
from stoker.server.tasks import first_of
from stoker.spec.settings import Settings
from stoker.store.database import Database

# Longer than the 60 s for which load balancers commonly keep an idle connection, so that it is
# never this side that closes one as it is reused.
_KEEP_ALIVE = 75


def build(
    settings: Settings, database: Database, gateway: Gateway, logs: Logs, responses: Responses
) -> ASGIApp:
    rest = FastAPI(openapi_url=None)
    operations = Operations(settings, database)
    services = admin.Services(settings, database, operations, logs, gateway)
    admin.install(rest, services)
    llm_engine.install(rest, services)
    rest.include_router(llm_on_ray.router)
    batches.install(rest)
    rest.include_router(metrics.router)
    rest.include_router(dashboard.router)
    responses_api.install(rest)
    create = responses_api.Create(responses, gateway, settings)
    app = OpenAIApp(gateway, settings, SimpleApp(gateway, settings, rest), {create.path: create})
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/").lower() for origin in settings.cors_origins],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "x-stoker-replica", "retry-after"],
    )


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, started: Callable[[], None]) -> None:
        super().__init__(config)
        self._started = started

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`Stop` hears the signals."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._started()

    async def drop_lingering(self) -> None:
        """Closing TLS waits 30 s for a goodbye that an idle client never sends."""
        while True:
            closing = [
                c.transport for c in self.server_state.connections if c.transport.is_closing()
            ]
            await asyncio.sleep(2)
            for transport in closing:
                with contextlib.suppress(AttributeError):  # It has closed meanwhile.
                    if self.config.is_ssl and not transport.get_write_buffer_size():
                        transport.abort()


async def serve(
    app: ASGIApp,
    settings: Settings,
    listener: socket.socket,
    stop: Stop,
    started: Callable[[], None],
) -> None:
    """Serve until asked to stop, then let open requests finish."""
    config = uvicorn.Config(
        app,
        http=JoiningProtocol,
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    server = _Uvicorn(config, started)

    async def obey() -> None:
        await stop.asked.wait()
        server.should_exit = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout):
                await first_of(stop.hurried.wait(), server.drop_lingering())
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        server.force_exit = True

    obeying = asyncio.create_task(obey())
    try:
        await server.serve([listener])
    finally:
        obeying.cancel()
