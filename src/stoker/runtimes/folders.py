"""Where a node keeps each replica's state, socket and log."""

import hashlib
import os
import shutil
import stat
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.spec.errors import SetupError

SOCKET = "engine.sock"
LONGEST_SOCKET_PATH = 107
KEPT_LOGS = 200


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
        state = self.state(replica)
        scratch = state / "engine"
        if len(os.fsencode(scratch / SOCKET)) > LONGEST_SOCKET_PATH:
            scratch = private_temporary() / hashlib.sha256(os.fsencode(state)).hexdigest()[:24]
        for folder in (state, scratch):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700, parents=True)
        return scratch

    def discard(self, replica: str) -> None:
        shutil.rmtree(self.state(replica), ignore_errors=True)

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
