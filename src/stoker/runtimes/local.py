"""Replicas on this machine."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from stoker.engines.resolve import resolve
from stoker.policy import placement
from stoker.runtimes import hardware, hosted
from stoker.runtimes.base import Order, Room, Seen
from stoker.runtimes.folders import Folders
from stoker.runtimes.keeper import logs
from stoker.runtimes.link import Link
from stoker.runtimes.locks import Locks, Taken
from stoker.runtimes.replica import Node, Replica
from stoker.runtimes.threads import lengthy
from stoker.spec.errors import StokerError, Unavailable, Unsupported
from stoker.spec.hardware import Slot
from stoker.spec.home import Home
from stoker.spec.model import Recipe
from stoker.spec.progress import Progress
from stoker.spec.release import Needs, Release
from stoker.spec.settings import Settings

# Nothing says when another home lets go of a GPU.
_RETRY_EVERY = 1.0


class LocalRuntime:
    def __init__(self, settings: Settings) -> None:
        home = Home(settings.home.expanduser().absolute())
        self._folders = Folders(home.run / "replicas", home.logs / "replicas")
        # A controller of its own has gateways, which go on serving while it is away.
        grace = settings.orphan_grace if settings.role == "all" else None
        self._node = Node(settings, self._folders, hardware.detect(), 0, grace)
        self._replicas: dict[str, Replica] = {}
        self._hosted: dict[str, Seen] = {}
        self._waiting: dict[str, Order] = {}
        self._memory_held = 0
        self._retry: asyncio.TimerHandle | None = None

    async def open(self, epoch: int) -> None:
        self._node.epoch = epoch
        self._folders.run.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = [folder.name for folder in self._folders.run.iterdir() if folder.is_dir()]
        await asyncio.gather(*(self._adopt(name) for name in names if name not in self._replicas))

    async def prepare(
        self, model: str, recipe: Recipe, progress: Progress, *, previous: Release | None = None
    ) -> Release:
        node = self._node
        work = partial(
            resolve, recipe, node.hardware, node.settings, progress, previous, name=model
        )
        return await lengthy(work, progress)

    async def room(self, needs: Needs, *, without: Sequence[str] = ()) -> Room:
        if reason := placement.never_fits(needs, self._node.hardware):
            return Room("never", reason)
        with closing(Locks(self._node.settings.locks)) as locks:
            free = self._free(needs, locks, without)
        slot = placement.place(needs, self._node.hardware, free)
        return Room("later", slot) if isinstance(slot, str) else Room("now")

    async def start(self, order: Order) -> None:
        if order.release.kind == "urls":
            self._hosted.setdefault(order.replica, hosted.running(order))
        elif replica := self._replicas.get(order.replica):
            replica.follow(order)
        else:
            self._add(order.replica).follow(order)
            self._waiting[order.replica] = order
            self._admit(order)

    async def observe(self) -> Mapping[str, Seen]:
        return {id: replica.seen for id, replica in self._replicas.items()} | self._hosted

    async def stop(self, replica: str) -> None:
        if replica in self._hosted:
            self._hosted[replica] = hosted.STOPPED
        elif replica in self._replicas:
            self._replicas[replica].stop()

    async def forget(self, replica: str) -> None:
        self._hosted.pop(replica, None)
        if replica in self._replicas and self._replicas[replica].seen.phase == "exited":
            del self._replicas[replica]
            self._folders.discard(replica)
            await asyncio.to_thread(self._folders.prune_logs, self._replicas)

    async def rest(self, replica: str) -> None:
        if replica not in self._hosted:
            await self._known(replica).rest()

    async def wake(self, replica: str) -> None:
        if replica not in self._hosted:
            await self._known(replica).wake()

    async def cpu_seconds(self, replica: str) -> float | None:
        return await self._replicas[replica].cpu_seconds() if replica in self._replicas else None

    async def fetch_adapter(self, replica: str, source: str) -> str:
        if replica in self._hosted:
            raise Unsupported(hosted.NO_ADAPTERS)
        return await self._known(replica).fetch_adapter(source)

    async def log(self, replica: str, offset: int) -> tuple[bytes, int]:
        return await asyncio.to_thread(logs.read, self._folders.log(replica), offset)

    async def close(self) -> None:
        self._waiting.clear()
        await asyncio.gather(*(replica.close() for replica in self._replicas.values()))
        self._replicas.clear()
        self._hosted.clear()
        self._memory_held = 0

    def _known(self, replica: str) -> Replica:
        if replica not in self._replicas:
            raise Unavailable(f"Replica {replica} is not running.")
        return self._replicas[replica]

    def _add(self, id: str) -> Replica:
        replica = self._replicas[id] = Replica(id, self._node, self._exited)
        return replica

    async def _adopt(self, id: str) -> None:
        link = await Link.find(self._folders.state(id))
        if link is None:
            self._folders.discard(id)
            return
        replica = self._add(id)
        await replica.adopt(link)
        self._memory_held += replica.note.memory

    def _exited(self, replica: Replica) -> None:
        self._memory_held -= replica.note.memory
        self._waiting.pop(replica.id, None)
        if self._waiting:
            self._retry_in(0)

    def _free(self, needs: Needs, locks: Locks, without: Sequence[str] = ()) -> placement.Free:
        memory = self._node.hardware.memory - self._memory_held
        gpus = {gpu.id: locks.free_share(gpu) for gpu in self._node.hardware.gpus if needs.gpus}
        for id in set(without):
            if (replica := self._replicas.get(id)) and replica.seen.phase != "exited":
                memory += replica.note.memory
                for gpu in gpus.keys() & set(replica.note.slot.gpus):
                    gpus[gpu] += replica.note.slot.gpu_share
        return placement.Free(memory, gpus=gpus)

    def _admit(self, order: Order) -> None:
        """Claim room at once, so that the next call of `room` counts it as taken."""
        replica = self._replicas[order.replica]
        if reason := placement.never_fits(order.release.needs, self._node.hardware):
            replica.fail(reason)
            return
        locks = Locks(self._node.settings.locks)
        slot: Slot | str = "Waiting for another server on this machine"
        try:
            with suppress(Taken):
                slot = self._claim(order, locks)
        except StokerError as error:
            locks.close()
            replica.fail(error.message)
            return
        if isinstance(slot, str):
            locks.close()
            replica.wait(slot)
            self._retry_in(_RETRY_EVERY)
        else:
            del self._waiting[order.replica]
            replica.launch(slot, locks)
            self._memory_held += replica.note.memory

    def _claim(self, order: Order, locks: Locks) -> Slot | str:
        needs, machine = order.release.needs, self._node.hardware
        free = self._free(needs, locks)
        if free.gpus:
            # Programs other than Stoker take no lock, so prefer the GPUs that they leave alone.
            used = {gpu.id: used >> 30 for gpu, used in hardware.survey_gpus()}
            emptiest = sorted(free.gpus, key=lambda gpu: used.get(gpu, 0))
            free = replace(free, gpus={gpu: free.gpus[gpu] for gpu in emptiest})
        # Nothing is known of how a command uses cores, unless its spec says.
        sized = needs.cpus or order.release.kind != "command"
        cores = placement.cores_wanted(needs, machine, order.peers) if sized else 0
        if cores:
            free = replace(free, cores=locks.free_cores(machine.cores))
        slot = placement.place(needs, machine, free, cores)
        if isinstance(slot, Slot):
            locks.take_cores(slot.cores)
            for gpu in machine.gpus:
                if gpu.id in slot.gpus:
                    locks.take_gpu(gpu, slot.gpu_share)
        return slot

    def _retry_in(self, seconds: float) -> None:
        if self._retry and seconds:
            return
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(seconds, self._admit_waiting)

    def _admit_waiting(self) -> None:
        self._retry = None
        for order in list(self._waiting.values()):
            self._admit(order)
