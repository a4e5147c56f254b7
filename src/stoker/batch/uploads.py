"""Operations on files, in any role. Contents pass in pieces, never whole in memory."""

from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, Final

from stoker.spec.errors import NotFound, StokerError, TooLarge
from stoker.spec.keys import Key
from stoker.spec.settings import Settings
from stoker.store import batches, files
from stoker.store.database import Database
from stoker.store.files import File
from stoker.store.paging import owner_of
from stoker.store.storage import Storage, finish

_PIECE: Final = 1 << 20


def too_large(settings: Settings) -> TooLarge:
    return TooLarge(
        f"The file is over the limit of {settings.max_file:,} bytes (setting max_file)."
    )


class Upload:
    """Must end with `publish` or `discard`."""

    def __init__(
        self, settings: Settings, database: Database, storage: Storage, owner: int
    ) -> None:
        self._settings, self._database, self._storage = settings, database, storage
        self._size = 0
        with database.write(serial=False) as conn:
            self._id = files.reserve(conn, owner)
        self._stream = storage.write(self._id)

    def write(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > self._settings.max_file:
            raise too_large(self._settings)
        with self._storage.trouble():
            self._stream.write(piece)

    def publish(self, filename: str, purpose: str, life: float | None = None) -> File:
        with self._storage.trouble():
            finish(self._stream)
        life = life or self._settings.keep_files
        with self._database.write(serial=False) as conn:
            return files.publish(conn, self._id, filename, purpose, self._size, life)

    def discard(self) -> None:
        """What cannot be removed now goes when the file's record expires."""
        with suppress(StokerError), self._storage.trouble():
            self._stream.close()
        with suppress(StokerError):
            self._storage.remove(self._id)


class Files:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        self._storage = Storage(settings)

    def upload(self, key: Key | None) -> Upload:
        return Upload(self._settings, self._database, self._storage, owner_of(key))

    def get(self, id: str, key: Key | None) -> File:
        with self._database.read() as conn:
            return files.get(conn, id, key)

    def page(
        self,
        key: Key | None,
        *,
        purpose: str | None = None,
        after: str | None = None,
        limit: int = 10_000,
        newest_first: bool = True,
    ) -> tuple[list[File], bool]:
        with self._database.read() as conn:
            return files.page(
                conn, key, purpose=purpose, after=after, limit=limit, newest_first=newest_first
            )

    def contents(self, file: File) -> Iterator[bytes]:
        try:
            return _pieces(self._storage.read(file.id))
        except FileNotFoundError:
            raise NotFound(
                f"The contents of {file.id} are not in this server's storage. Servers on several "
                "machines must share the setting files_url."
            ) from None

    def delete(self, id: str, key: Key | None) -> None:
        """A batch that is running keeps its input's contents, which go at a later sweep."""
        with self._database.write() as conn:
            files.unlist(conn, files.get(conn, id, key).id)
            needed = id in batches.inputs_in_use(conn)
        if not needed:
            self._storage.remove(id)

    def sweep(self) -> None:
        """Remove the files and batches whose time is up."""
        with self._database.write() as conn:
            batches.forget_expired(conn)
            expired = set(files.expired(conn)) - batches.inputs_in_use(conn)
        for id in expired:
            self._storage.remove(id)
            with self._database.write(serial=False) as conn:
                files.forget(conn, id)


def _pieces(stream: BinaryIO) -> Iterator[bytes]:
    with stream:
        while piece := stream.read(_PIECE):
            yield piece
