"""Async tasks and batch jobs, for as long as this controller leads."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Final

from stoker.compat.llm_engine.job_runner import JobRunner
from stoker.compat.llm_engine.task_runner import TaskRunner
from stoker.gateway import Gateway
from stoker.spec.errors import Unavailable
from stoker.spec.settings import Settings
from stoker.store import llm_engine_jobs, llm_engine_tasks
from stoker.store.database import Database, Deposed, StoreDown

log = logging.getLogger(__name__)

_STEP_EVERY: Final = 0.5
_SWEEP_EVERY: Final = 600.0


class Worker:
    def __init__(
        self, settings: Settings, database: Database, gateway: Gateway, epoch: int
    ) -> None:
        self._database = database
        self._tasks = TaskRunner(settings, database, gateway, epoch, self._spawn)
        self._jobs = JobRunner(settings, database, gateway, epoch)
        self._followed: set[str] = set()
        self._children: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled. Raises Deposed when another controller has taken over."""
        loop = asyncio.get_running_loop()
        unlisten = self._database.on_change(lambda: loop.call_soon_threadsafe(self._woken.set))
        self._spawn(self._sweep())
        try:
            while True:
                self._woken.clear()
                with suppress(StoreDown):
                    await self._review()
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._woken.wait()
        finally:
            unlisten()
            for child in self._children:
                child.cancel()
            await asyncio.gather(*self._children, return_exceptions=True)
            self._tasks.close()

    async def _review(self) -> None:
        for child in [child for child in self._children if child.done()]:
            self._children.remove(child)
            child.result()
        await self._tasks.review()
        for id in set(await asyncio.to_thread(self._jobs.active)) - self._followed:
            self._followed.add(id)
            self._spawn(self._advance(id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._children.add(asyncio.create_task(self._guarded(work)))

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        """A fault in one task or job does not end the controller."""
        try:
            await work
        except Deposed:
            raise
        except Exception:
            log.exception("An llm-engine task or job met a fault, and will be tried again.")
        else:
            self._woken.set()

    async def _advance(self, id: str) -> None:
        try:
            with suppress(Unavailable):
                while await asyncio.to_thread(self._jobs.step, id):
                    pass
            await asyncio.sleep(_STEP_EVERY)
        finally:
            self._followed.remove(id)

    async def _sweep(self) -> None:
        def forget() -> None:
            with suppress(StoreDown), self._database.write(serial=False) as conn:
                llm_engine_tasks.forget_expired(conn)
                llm_engine_jobs.forget_expired(conn)

        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            await asyncio.to_thread(forget)
