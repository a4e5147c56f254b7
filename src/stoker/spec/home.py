"""Where things lie in a home. Every command imports this, so it stays light."""

import os
from dataclasses import dataclass
from pathlib import Path


def _base(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "stoker"


def default_home() -> Path:
    return _base("XDG_DATA_HOME", ".local/share")


def default_cache() -> Path:
    return _base("XDG_CACHE_HOME", ".cache")


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("STOKER_HOME") or default_home()).expanduser().absolute())

    @property
    def database(self) -> Path:
        return self.root / "stoker.db"

    @property
    def admin_key(self) -> Path:
        return self.root / "admin.key"

    @property
    def address(self) -> Path:
        """Holds the running server's base URL."""
        return self.root / "address"

    @property
    def grpc_address(self) -> Path:
        """Holds HOST:PORT while the server speaks gRPC."""
        return self.root / "grpc-address"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def replica_logs(self) -> Path:
        return self.logs / "replicas"

    @property
    def run(self) -> Path:
        return self.root / "run"

    @property
    def files(self) -> Path:
        return self.root / "files"

    @property
    def backups(self) -> Path:
        return self.root / "backups"
