"""Where files' contents lie: a folder in the home, or any fsspec URL."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO

from stoker.spec.errors import SetupError, StokerError, Unavailable
from stoker.spec.home import Home
from stoker.spec.settings import Settings


class StorageDown(Unavailable):
    code = "storage_unavailable"


class Storage:
    """Contents are named by ids that Stoker made, never by a user's text."""

    def __init__(self, settings: Settings) -> None:
        self._url = settings.files_url
        self._folder = Home(settings.home).files

    @cached_property
    def _place(self) -> tuple[Any, str]:
        import fsspec

        if not self._url:
            return fsspec.filesystem("file"), str(self._folder)
        try:
            system, root = fsspec.core.url_to_fs(self._url)
        except (ImportError, ValueError) as error:
            raise SetupError(f"The setting files_url cannot be used: {error}") from error
        return system, root.rstrip("/")

    def read(self, name: str) -> BinaryIO:
        """Raises FileNotFoundError for contents that are gone."""
        system, root = self._place
        with self.trouble():
            stream: BinaryIO = system.open(f"{root}/{name}", "rb")
        return stream

    def write(self, name: str) -> BinaryIO:
        system, root = self._place
        with self.trouble():
            system.makedirs(root, exist_ok=True)
            stream: BinaryIO = system.open(f"{root}/{name}", "wb")
        return stream

    def remove(self, name: str) -> None:
        system, root = self._place
        with suppress(FileNotFoundError), self.trouble():
            system.rm_file(f"{root}/{name}")

    @staticmethod
    @contextmanager
    def trouble() -> Iterator[None]:
        """Each of fsspec's backends has exceptions of its own."""
        try:
            yield
        except (StokerError, FileNotFoundError):
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise StorageDown(f"The files' storage failed: {cause}.") from error


def finish(stream: BinaryIO) -> None:
    """Close a written stream, with its contents on the disk before any record says so."""
    stream.flush()
    with suppress(io.UnsupportedOperation):
        os.fsync(stream.fileno())
    stream.close()
