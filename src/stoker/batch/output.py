"""Writes a batch's files, in input order. Until they are published, a crash only repeats this."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, Final

from sqlalchemy import Connection

from stoker.batch.results import error_line, request_id, unpacked
from stoker.batch.spool import Spool
from stoker.spec.batches import BatchState
from stoker.store import batches, files
from stoker.store.batches import Batch
from stoker.store.database import Database
from stoker.store.storage import Storage, finish

_ENDINGS: Final = {
    BatchState.FINALIZING: BatchState.COMPLETED,
    BatchState.CANCELLING: BatchState.CANCELLED,
    BatchState.IN_PROGRESS: BatchState.EXPIRED,
}


@dataclass
class _File:
    id: str
    stream: BinaryIO
    size: int = 0


class Written:
    def __init__(self) -> None:
        self.files: dict[str, _File] = {}

    def publish(self, conn: Connection, batch: Batch) -> None:
        for kind, file in self.files.items():
            name = f"{batch.id}_{kind}.jsonl"
            files.publish(conn, file.id, name, "batch_output", file.size, batch.keep)
            setattr(batch, f"{kind}_file", file.id)
        batch.tally.failed = batch.total - batch.tally.completed
        batches.move(conn, batch, _ENDINGS[batch.state])


def write(batch: Batch, spool: Spool, database: Database, storage: Storage) -> Written:
    written = Written()
    ending = _ENDINGS[batch.state]

    def unfinished(number: int, plain: bool, carried: bytes) -> bytes:
        why = "was cancelled" if ending is BatchState.CANCELLED else "ran out of time"
        message = f"The batch {why} before this row had run."
        return error_line(request_id(batch.id, number), plain, carried, f"batch_{ending}", message)

    with database.read() as conn:
        parts = batches.results(conn, batch.id)
        spool.add_results(result for part in parts for result in unpacked(*part))
    with ExitStack() as streams:

        def put(failed: bool, line: bytes) -> None:
            kind = "error" if failed and not batch.options.merged else "output"
            if (file := written.files.get(kind)) is None:
                with database.write(serial=False) as conn:
                    id = files.reserve(conn, batch.owner)
                file = written.files[kind] = _File(id, streams.enter_context(storage.write(id)))
            file.stream.write(line)
            file.size += len(line)

        with storage.trouble():
            spool.write_out(unfinished, put)
            for file in written.files.values():
                finish(file.stream)
    return written
