"""The process: its socket, its signals, and the `/fake/` routes through which tests steer it."""

import asyncio
import importlib
import inspect
import os
import socket
import sys
from pathlib import Path

import uvicorn
import uvloop
from msgspec import convert, json

from .app import App, Reply, read_body
from .engine import Engine
from .knobs import Fault

COUNTS = "requests", "open", "peak_open", "aborted", "faults", "prompt_tokens", "completion_tokens"


class Server(uvicorn.Server):
    def __init__(self, engine, middleware):
        self.engine = engine
        self.app = App(engine)
        for path in middleware:
            module, _, name = path.rpartition(".")
            wrapper = getattr(importlib.import_module(module), name)
            if not inspect.isclass(wrapper):
                raise ValueError(f"Invalid middleware {path}. Must be a class.")
            self.app = wrapper(self.app)
        config = uvicorn.Config(
            self.outermost,
            http="httptools",
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=8192,
            timeout_keep_alive=engine.knobs.keep_alive,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def outermost(self, scope, receive, send):
        if scope["path"].startswith("/fake/"):
            order = json.decode(await read_body(receive) or b"{}")
            answer = self.control(scope["path"].removeprefix("/fake/"), order)
            await Reply(scope, send).whole(200, answer or {})
        else:
            # ASGI has no way to drop a connection, so faults need uvicorn's own transport.
            await self.app(scope | {"transport": send.__self__.transport}, receive, send)

    def control(self, name, order):
        engine = self.engine
        match name:
            case "state":
                return {count: engine.counts[count] for count in COUNTS} | {
                    "connections": len(self.server_state.connections) - 1,
                    "adapters": engine.adapters,
                    "asleep": engine.asleep,
                    "frozen": engine.knobs.frozen,
                }
            case "requests":
                return {"requests": list(engine.requests)}
            case "set":
                for knob, value in order.items():
                    setattr(engine.knobs, knob, value)
                engine.wake()
            case "fault":
                engine.faults.append(convert(order, Fault))
            case "reset":
                engine.faults.clear()
                engine.requests.clear()
                for count in set(COUNTS) - {"open"}:
                    engine.counts[count] = 0
            case "close_idle":
                for connection in list(self.server_state.connections):
                    if connection.cycle is None or connection.cycle.response_complete:
                        connection.transport.close()
        return None

    def handle_exit(self, sig, frame):
        self.engine.stopping = True

    async def on_tick(self, counter):
        """As in vLLM, a signal aborts open requests once `shutdown_timeout` has passed."""
        engine = self.engine
        if not engine.stopping:
            return await super().on_tick(counter)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + engine.knobs.shutdown_timeout
        while engine.counts["open"] and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        engine.aborted = True
        engine.wake()
        return True


def listen(uds, host, port):
    """Bind as vLLM does: a socket file that an earlier engine left behind is an error."""
    if uds:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(uds)
        return listener, f"unix:{uds}"
    listener = socket.create_server((host, port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{host}:{listener.getsockname()[1]}"


def serve(knobs, listener, address, root="", middleware=(), adapters=(), worker=None):
    async def run():
        engine = Engine(knobs, root)
        engine.adapters.update(adapters)
        server = Server(engine, middleware)
        if worker:
            asyncio.get_running_loop().add_reader(os.pidfd_open(worker), _worker_died)
        listener.listen(8192)
        if knobs.registry:
            _register(Path(knobs.registry), address, worker)
        print(f"INFO: Application startup complete at {address}", flush=True)
        await server.serve([listener])

    uvloop.run(run())


def _worker_died():
    print("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", flush=True)
    os._exit(1)


def _register(registry, address, worker):
    entry = {"address": address, "worker": worker, "argv": sys.argv[1:], "env": dict(os.environ)}
    draft = registry / f"{os.getpid()}.draft"
    draft.write_bytes(json.encode(entry))
    draft.rename(draft.with_suffix(".json"))
