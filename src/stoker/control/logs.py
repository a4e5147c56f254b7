"""Reading a model's engine logs, from wherever its replicas run."""

import asyncio
import codecs
from functools import cached_property

from stoker.runtimes.base import Runtime
from stoker.spec.errors import BadInput, NotFound, Unavailable
from stoker.spec.home import Home
from stoker.spec.lifecycles import ENDED, ReplicaState
from stoker.spec.settings import Settings
from stoker.spec.views import LogChunk, LogPage
from stoker.store import models, replicas
from stoker.store.database import Database
from stoker.store.replicas import ReplicaRow

_TAIL = 64 << 10


class Logs:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        # Set while this process leads.
        self.runtime: Runtime | None = None

    async def read(
        self, name: str, cursor: str | None = None, replica: str | None = None
    ) -> LogPage:
        """The end of each replica's log or, with a page's cursor, what has been added since."""
        offsets = _parse(cursor)
        rows = await asyncio.to_thread(self._replicas, name, replica)
        runtime = self.runtime or self._own_machine
        shown = _shown(rows, offsets) if replica is None else rows
        # A replica that began after the first page is shown from its start.
        default = -_TAIL if cursor is None else 0
        read = await asyncio.gather(
            *(runtime.log(row.id, offsets.get(row.id, default)) for row in shown)
        )
        chunks, marks = [], []
        for row, (data, offset) in zip(shown, read, strict=True):
            # A character that is cut in two is left for the next page.
            text, used = codecs.utf_8_decode(data, "replace", False)
            marks.append(f"{row.id}:{offset - (len(data) - used)}")
            if text:
                chunks.append(LogChunk(replica=row.id, text=text))
        if not chunks and self.runtime is None and self._elsewhere(shown):
            raise Unavailable(
                f"The logs of {name} are not in this process's home, and it does not lead. "
                "Set STOKER_URL to the leading controller's address."
            )
        return LogPage(chunks=chunks, cursor=",".join(marks) or "-:0")

    @cached_property
    def _own_machine(self) -> Runtime:
        """Never opened: a gateway that shares the controller's home only reads its files."""
        from stoker.runtimes.local import LocalRuntime

        return LocalRuntime(self._settings)

    def _elsewhere(self, rows: list[ReplicaRow]) -> bool:
        """Whether they ran from another home. An engine may just have said nothing yet."""
        led_here = Home(self._settings.home.expanduser()).replica_logs.exists()
        return not led_here and any(row.pid for row in rows)

    def _replicas(self, name: str, replica: str | None) -> list[ReplicaRow]:
        with self._database.read() as conn:
            models.get(conn, name)
            rows = [row for row in replicas.of_model(conn, name) if row.url is None]
        if replica is not None:
            rows = [row for row in rows if row.id == replica]
            if not rows:
                raise NotFound(f"{name} has no replica {replica!r}. `stoker status` lists them.")
        return rows


def _shown(rows: list[ReplicaRow], followed: dict[str, int]) -> list[ReplicaRow]:
    """The live replicas, the last to end if it explains something, and those being followed."""
    live = [row for row in rows if row.state not in ENDED]
    ended = sorted((row for row in rows if row.state in ENDED), key=lambda row: row.since)[-1:]
    serving = any(row.state is ReplicaState.READY for row in live)
    wanted = {row.id for row in live} | followed.keys()
    wanted.update(row.id for row in ended if not live or (row.faulty and not serving))
    return [row for row in rows if row.id in wanted]


def _parse(cursor: str | None) -> dict[str, int]:
    pairs = [mark.rpartition(":") for mark in cursor.split(",")] if cursor else []
    if not all(
        id and offset.isascii() and offset.isdigit() and len(offset) < 19 for id, _, offset in pairs
    ):
        raise BadInput("That is not a cursor from a page of logs.", param="cursor")
    return {id: int(offset) for id, _, offset in pairs}
