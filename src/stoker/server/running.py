"""The order in which the parts start and stop."""

import asyncio
import gc
import importlib
import socket
import sys
from collections.abc import Callable

from stoker.control.logs import Logs
from stoker.gateway import Gateway
from stoker.server import premises, rpc
from stoker.server.leading import Leading
from stoker.server.stopping import Stop
from stoker.server.tasks import first_of
from stoker.spec.home import Home
from stoker.spec.settings import Settings
from stoker.store.database import Database


async def run(
    settings: Settings,
    database: Database,
    listener: socket.socket,
    grpc_port: socket.socket | None,
    started: Callable[[], None],
) -> None:
    stop = Stop(settings)
    logs = Logs(settings, database)
    gateway = Gateway(settings, database)
    leading = Leading(settings, database, gateway, logs, stop)
    if settings.role == "all":
        premises.succeed_gateway(Home(settings.home), database, gateway.id)
    await gateway.start()
    control = asyncio.create_task(
        leading.dismissed.wait() if settings.role == "gateway" else leading.run()
    )
    # A controller that has failed takes the process with it, for a supervisor to start anew.
    control.add_done_callback(lambda _: stop.asked.set())
    try:
        if settings.role != "gateway":
            await first_of(leading.settled.wait(), stop.asked.wait())
        # FastAPI is slow to import, so engines are launched first and the loop goes on meanwhile.
        await _import_aside("stoker.server.web")
        from stoker.responses.creating import Responses
        from stoker.server import web

        if not stop.asked.is_set():
            responses = Responses(settings, database, gateway)
            app = web.build(settings, database, gateway, logs, responses)
            async with (
                responses.background.running(),
                rpc.serving(settings, gateway, grpc_port, stop),
            ):
                # What start-up made lives on, and full collections need not walk it between tokens.
                gc.freeze()
                leading.serving.set()
                await web.serve(app, settings, listener, stop, started)
    finally:
        stop.asked.set()
        leading.dismissed.set()
        try:
            await control
        finally:
            await gateway.close()


async def _import_aside(module: str) -> None:
    """A launch makes many small calls, and each would wait 5 ms for the importing thread."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    try:
        await asyncio.to_thread(importlib.import_module, module)
    finally:
        sys.setswitchinterval(usual)
