"""What a node has, and what a replica is given of it."""

from msgspec import Struct


class Gpu(Struct, frozen=True):
    id: str
    name: str
    memory: int


class Hardware(Struct, frozen=True):
    machine: str
    cores: tuple[int, ...]
    memory: int
    cpu_flags: frozenset[str] = frozenset()
    gpus: tuple[Gpu, ...] = ()


class Slot(Struct, frozen=True):
    """One node's part of a replica. No cores means that it is not pinned."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    gpu_share: float = 1.0
