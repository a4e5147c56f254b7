"""The gRPC side, for a server that is given a port for it."""

import asyncio
import contextlib
import importlib
import socket
from collections.abc import AsyncIterator

from stoker.gateway import Gateway
from stoker.server import premises
from stoker.server.stopping import Stop
from stoker.server.tasks import first_of
from stoker.spec.home import Home
from stoker.spec.settings import Settings


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, gateway: Gateway, reserved: socket.socket | None, stop: Stop
) -> AsyncIterator[None]:
    """Serve on the reserved port. Its calls drain beside HTTP's, and leaving waits for them."""
    if reserved is None:
        yield
        return
    await asyncio.to_thread(importlib.import_module, "stoker.api.grpc")
    from stoker.api.grpc import Server

    server = Server(gateway, settings)

    async def obey() -> None:
        await stop.asked.wait()
        await first_of(server.drain(), stop.hurried.wait(), asyncio.sleep(settings.drain_timeout))
        await server.close()

    host, port = reserved.getsockname()[:2]
    address = premises.address_of(reserved, settings)
    # gRPC cannot take over a socket.
    reserved.close()
    await server.start(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    obeying = asyncio.create_task(obey())
    try:
        premises.write_private(Home(settings.home).grpc_address, address)
        yield
    finally:
        stop.asked.set()
        await obeying
