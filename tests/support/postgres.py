"""A PostgreSQL server of the tests' own, which they may stop and start."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.waiting import free_port, missing


class Postgres:
    def __init__(self):
        on_path = shutil.which("pg_ctl")
        found = (
            [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        )
        if not found:
            missing("PostgreSQL's server is not installed.")
        self.programs = found[-1].resolve().parent
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="stoker-postgres-"))
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        self._run("initdb", "-D", "data", "-U", "stoker", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -F"
        self._run("pg_ctl", "-D", "data", "-o", options, "-l", "log", "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "stoker", name)
        return f"postgresql://stoker@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *args):
        result = subprocess.run(
            [self.programs / program, *args],
            cwd=self.folder,
            user=self.user,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server
