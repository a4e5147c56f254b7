"""What this process may use of its machine: affinity, cgroup limits and visible GPUs."""

import math
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.spec.hardware import Gpu, Hardware


def detect(root: Path = Path("/")) -> Hardware:
    """`root` holds /proc and /sys."""
    cores = sorted(os.sched_getaffinity(0), key=lambda core: _position(root, core))
    allowed = math.ceil(min([len(cores), *_cpu_quotas(root)]))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Hardware(
        machine=platform.machine(),
        cores=tuple(cores[:allowed]),
        memory=min([installed, *_memory_limits(root)]),
        cpu_flags=_cpu_flags(root),
        gpus=tuple(gpu for gpu, _ in survey_gpus()),
        quota=allowed < len(cores),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _position(root: Path, core: int) -> tuple[int, int, int]:
    """Sorts a core's threads together, so that neighbours share no core and few sockets."""
    topology = root / f"sys/devices/system/cpu/cpu{core}/topology"
    socket, place = (_text(topology / name) for name in ("physical_package_id", "core_id"))
    return int(socket or 0), int(place or core), core


def _cpu_flags(root: Path) -> frozenset[str]:
    with suppress(OSError), (root / "proc/cpuinfo").open() as lines:
        for line in lines:
            name, _, flags = line.partition(":")
            if name.strip() in ("flags", "Features"):
                return frozenset(flags.split())
    return frozenset()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups, of either version, and their parents, whose limits also bind."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _memory_limits(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            yield int(limit)


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, period = _text(group / "cpu.max").split() or (
            _text(group / "cpu.cfs_quota_us"),
            _text(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            yield int(quota) / int(period)


def survey_gpus() -> list[tuple[Gpu, int]]:
    """Each visible GPU, with the bytes in use on it by anyone."""
    import pynvml

    try:
        # Never shut down: only the first call is slow, and it makes no CUDA context.
        pynvml.nvmlInit()
        every = [_ask(pynvml, str(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [each for each in every if each]
    chosen: dict[str, tuple[Gpu, int]] = {}
    for name in map(str.strip, visible.split(",")):
        matches = [
            each
            for each in ([_ask(pynvml, name)] if name.startswith("MIG-") else every)
            if each and _is_named(each[0], name)
        ]
        # CUDA too ignores everything from the first name that it does not know.
        if len(matches) != 1:
            break
        chosen[matches[0][0].id] = matches[0]
    return list(chosen.values())


def gpu_ids(names: Iterable[str], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """The ids of GPUs that another program may name by UUID, and in any order."""
    ids = (next((gpu.id for gpu in gpus if _is_named(gpu, name)), name) for name in names)
    return tuple(sorted(ids, key=lambda id: (len(id), id)))


def _is_named(gpu: Gpu, name: str) -> bool:
    return bool(name) and (name == gpu.id or gpu.uuid.startswith(name))


def _ask(nvml: Any, name: str) -> tuple[Gpu, int] | None:
    """None for a GPU that has fallen off its bus, or that this process may not use."""
    try:
        handle = (
            nvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.isdigit()
            else nvml.nvmlDeviceGetHandleByUUID(name)
        )
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, used = memory.total, memory.used
        except nvml.NVMLError_NotSupported:  # It shares the machine's memory.
            total, used = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
        return Gpu(
            name, nvml.nvmlDeviceGetName(handle), total, nvml.nvmlDeviceGetUUID(handle)
        ), used
    except nvml.NVMLError:
        return None
