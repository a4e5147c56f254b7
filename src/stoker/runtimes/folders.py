"""Where a node keeps each replica's state, socket and log."""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.runtimes.keeper.protocol import read_state
from stoker.spec.errors import SetupError

SOCKET = "engine.sock"
LONGEST_SOCKET_PATH = 107
KEPT_LOGS = 200
_DAY = 86_400


def private_temporary() -> Path:
    """This user's folder in /tmp. Not TMPDIR, which may be as deep as any home."""
    folder = Path(f"/tmp/stoker-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise SetupError(f"{folder} is not a private folder of this user. Remove it.")
    return folder


@dataclass(frozen=True)
class Folders:
    run: Path
    logs: Path

    def state(self, replica: str) -> Path:
        return self.run / _name(replica)

    def log(self, replica: str) -> Path:
        return self.logs / _name(replica)

    def create(self, replica: str) -> Path:
        """Make an empty state folder, and return the engine's own, where a socket will fit."""
        self.discard(replica)
        scratch = self._scratch(replica)
        for folder in (self.state(replica), scratch):
            folder.mkdir(mode=0o700, parents=True)
        return scratch

    def discard(self, replica: str) -> None:
        for folder in (self._scratch(replica), self.state(replica)):
            shutil.rmtree(folder, ignore_errors=True)

    def discard_abandoned(self) -> None:
        """Where nobody adopts, clear what keepers left whose owners died long ago."""
        for folder in self.run.glob("*"):
            with suppress(OSError):
                state = read_state(folder)
                if time.time() - folder.stat().st_mtime > _DAY and (not state or "ended" in state):
                    self.discard(folder.name)

    def _scratch(self, replica: str) -> Path:
        near = self.state(replica) / "engine"
        if len(os.fsencode(near / SOCKET)) <= LONGEST_SOCKET_PATH:
            return near
        return private_temporary() / hashlib.sha256(os.fsencode(near)).hexdigest()[:24]

    def prune_logs(self, live: Container[str]) -> None:
        """An engine that fails at every start must not fill the disk with logs."""
        with suppress(OSError):
            ended = [folder for folder in self.logs.iterdir() if folder.name not in live]
            if len(ended) > KEPT_LOGS:
                ended.sort(key=lambda folder: folder.stat().st_mtime)
                for folder in ended[:-KEPT_LOGS]:
                    shutil.rmtree(folder, ignore_errors=True)


def _name(replica: str) -> str:
    if "/" in replica or replica in ("", ".", ".."):
        raise ValueError(f"not a replica's id: {replica!r}")
    return replica
