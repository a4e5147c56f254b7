"""Copy a database to a file and back. A backup is an SQLite file, whichever database it is of."""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from stoker.spec.errors import BadInput, SetupError
from stoker.store.database import Database, StoreDown

_ROWS_AT_ONCE = 500


def fresh_path(folder: Path, revision: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    path, count = folder / f"stoker-{stamp}-schema-{revision}.db", 1
    while path.exists():
        count += 1
        path = folder / f"stoker-{stamp}-{count}-schema-{revision}.db"
    return path


def save(database: Database, path: Path) -> Path:
    """Write a consistent copy, also while a server runs. It appears whole or not at all."""
    if path.exists():
        raise BadInput(f"{path} exists, and a backup never overwrites a file. Name another.")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, "backup.db")
            partial.touch(mode=0o600)
            with database.read() as conn:
                _write_copy(conn, partial)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.rename(path)
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"Cannot write the backup {path}: {error}") from error
    return path


def revision_of(path: Path) -> str:
    if not path.is_file():
        raise BadInput(f"There is no backup at {path}.")
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as file:
            (verdict,) = file.execute("PRAGMA quick_check").fetchone()
            if verdict != "ok":
                raise BadInput(f"The backup {path} is damaged: {verdict}")
            return str(file.execute("SELECT version_num FROM alembic_version").fetchone()[0])
    except sqlite3.Error as error:
        raise BadInput(f"{path} is not a backup of Stoker's: {error}.") from error


def load(path: Path, conn: sa.Connection) -> None:
    """Replace the rows of a database whose schema is the backup's."""
    tables = _tables(conn)
    for table in reversed(tables):
        conn.execute(table.delete())
    with closing(Database(path)) as file, file.read() as source:
        _copy_rows(source, conn, tables)
    if conn.dialect.name == "postgresql":
        for table in tables:
            if (column := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
                following = sa.func.coalesce(sa.func.max(column), 0) + 1
                conn.execute(sa.select(sa.func.setval(sequence, following, False)))


def _write_copy(conn: sa.Connection, path: Path) -> None:
    source = conn.connection.driver_connection
    if isinstance(source, sqlite3.Connection):
        with closing(sqlite3.connect(path)) as target:
            source.backup(target)
        return
    portable = sa.MetaData()
    for table in _tables(conn):
        columns = (
            sa.Column(column.name, column.type.as_generic(), primary_key=column.primary_key)
            for column in table.columns
        )
        sa.Table(table.name, portable, *columns)
    try:
        with closing(Database(path)) as file, file.write() as copy:
            portable.create_all(copy)
            _copy_rows(conn, copy, portable.sorted_tables)
    except StoreDown as error:
        raise SetupError(f"The backup failed. {error}") from error


def _tables(conn: sa.Connection) -> list[sa.Table]:
    """The tables as they are, which may be an older schema than this code's."""
    found = sa.MetaData()
    found.reflect(conn)
    for table in found.tables.values():
        for column in table.columns:
            if isinstance(column.type, sa.JSON):
                column.type = sa.JSON(none_as_null=column.nullable or False)
    return found.sorted_tables


def _copy_rows(source: sa.Connection, target: sa.Connection, tables: list[sa.Table]) -> None:
    for table in tables:
        rows = source.execute(table.select().execution_options(yield_per=_ROWS_AT_ONCE))
        for part in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in part])
