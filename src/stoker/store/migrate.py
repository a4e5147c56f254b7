"""Bring a database to this version's schema, after a backup."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from stoker.spec.errors import SetupError
from stoker.store import backup
from stoker.store.database import Database

if TYPE_CHECKING:
    from alembic.config import Config

SCRIPTS = Path(__file__).with_name("migrations")


def known() -> list[str]:
    """Every revision, oldest first. File names say it, so a start need not import Alembic."""
    names = (path.name for path in (SCRIPTS / "versions").iterdir())
    return sorted(name[:4] for name in names if re.fullmatch(r"\d{4}_\w+\.py", name))


def head() -> str:
    return known()[-1]


def current(database: Database) -> str | None:
    if database.path and not database.path.exists():
        return None
    with database.read() as conn:
        return _revision(conn)


def upgrade(database: Database, backups: Path, target: str | None = None) -> Path | None:
    """Migrate in one transaction. Returns the backup, if there was anything to back up."""
    target = target or head()
    if current(database) == target:
        return None
    from alembic import command

    if database.path and not database.path.exists():
        _create(database.path)
    with database.write() as conn:
        # Another process may have migrated while this one waited for the lock.
        found = _revision(conn)
        if found == target:
            return None
        if found is not None and found not in known():
            raise SetupError(
                f"The database {database} has schema {found}, and this Stoker knows only up to "
                f"{head()}. It was last used by a newer Stoker: install that version, or restore "
                f"a backup from {backups}."
            )
        _be_patient(conn)
        saved = backup.save(database, backup.fresh_path(backups, found)) if found else None
        command.upgrade(alembic_config(conn), target)
    return saved


def restore(database: Database, path: Path, backups: Path) -> Path | None:
    """Put a backup in the database's place. Returns the backup of what stood there before."""
    from alembic import command

    revision = backup.revision_of(path)
    if revision not in known():
        raise SetupError(
            f"{path} has schema {revision}, from a newer Stoker. Restore it with that."
        )
    if database.path and not database.path.exists():
        _create(database.path)
    with database.write() as conn:
        _be_patient(conn)
        found = _revision(conn)
        saved = backup.save(database, backup.fresh_path(backups, found)) if found else None
        if found:
            existing = sa.MetaData()
            existing.reflect(conn)
            existing.drop_all(conn)
        command.upgrade(alembic_config(conn), revision)
        backup.load(path, conn)
    return saved


def alembic_config(conn: sa.Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    return config


def _create(path: Path) -> None:
    """The file will hold replicas' tokens and stored conversations, so only its owner reads it."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        raise SetupError(f"Cannot create the database {path}: {error.strerror}.") from error


def _be_patient(conn: sa.Connection) -> None:
    """The transaction stands idle while the backup is written."""
    if conn.dialect.name == "postgresql":
        conn.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")


def _revision(conn: sa.Connection) -> str | None:
    if not sa.inspect(conn).has_table("alembic_version"):
        return None
    revision: str | None = conn.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision
