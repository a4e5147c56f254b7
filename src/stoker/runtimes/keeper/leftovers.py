"""What a killed engine leaves behind: shared memory and sockets."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from . import tree

SHM = Path("/dev/shm")


def _listing() -> dict[str, int]:
    try:
        with os.scandir(SHM) as entries:
            return {entry.name: entry.inode() for entry in entries}
    except OSError:
        return {}


def _mapped(pids: Iterable[int], mode: bytes = b"") -> set[int]:
    """Inodes, not names: a semaphore is mapped under a name that it no longer has."""
    prefix = f" {SHM}/".encode()
    inodes: set[int] = set()
    for pid in pids:
        maps = tree.read(pid, "maps")
        if prefix in maps:
            rows = (line.split() for line in maps.splitlines() if prefix in line)
            inodes.update(int(row[4]) for row in rows if mode in row[1])
    return inodes


class SharedMemory:
    """Learns which files in /dev/shm an engine made. Weights that it reads there are not its."""

    def __init__(self) -> None:
        self._older = set(_listing())

    def changed_within(self, seconds: float) -> bool:
        return SHM.is_dir() and time.time() - SHM.stat().st_mtime < seconds

    def made_by(self, pids: Collection[int], known: Collection[str]) -> list[str]:
        new = {name: inode for name, inode in _listing().items() if name not in self._older}
        mapped = _mapped(pids, b"rw-s") if new else set()
        # OpenMP registers each process in a file that it does not keep mapped.
        registered = {f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}" for pid in pids}
        return sorted(
            name
            for name, inode in new.items()
            if inode in mapped or name in registered or name in known
        )


def remove(shm: Collection[str], scratch: str) -> None:
    """Call once the tree is gone. Memory that another process still maps stays."""
    files = {name: inode for name, inode in _listing().items() if name in shm}
    in_use = _mapped(each.pid for each in tree.everyone()) if files else set()
    for name, inode in files.items():
        if inode not in in_use:
            with contextlib.suppress(OSError):
                (SHM / name).unlink()
    _remove_folder(Path(scratch))


def _remove_folder(folder: Path) -> None:
    """shutil would load three compression libraries into every keeper."""
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                _remove_folder(entry)
            else:
                entry.unlink()
        folder.rmdir()
