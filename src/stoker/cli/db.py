"""`stoker db`. These open the database themselves, so they need no server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli import options
from stoker.cli.output import say
from stoker.spec.errors import BadInput, Conflict
from stoker.spec.home import Home

if TYPE_CHECKING:
    from stoker.spec.settings import Settings
    from stoker.store.database import Database

app = options.Commands(help="Migrate, back up and restore the database.")


@contextmanager
def opened(url: str | None) -> Iterator[tuple["Settings", "Database"]]:
    from stoker.spec.config import load_settings
    from stoker.store.database import Database

    settings = load_settings({"db": url})
    with closing(Database(settings.database_url)) as database:
        yield settings, database


@app.command()
def upgrade(db: options.Database = None) -> None:
    """Migrate to this version's schema, after a backup."""
    from stoker.store import migrate

    with opened(db) as (settings, database):
        if saved := migrate.upgrade(database, Home(settings.home).backups):
            say(f"Backed up to {saved}.")
        say(f"{database} has schema {migrate.head()}, the newest.")


@app.command()
def current(db: options.Database = None) -> None:
    """Show the database's schema."""
    from stoker.store import migrate

    with opened(db) as (_, database):
        found = migrate.current(database)
    if found is None:
        say(f"none ({database} is empty; `stoker db upgrade` or `stoker serve` sets it up)")
    elif found == migrate.head():
        say(f"{found} (up to date)")
    elif found in migrate.known():
        say(f"{found} (`stoker db upgrade` or `stoker serve` brings it to {migrate.head()})")
    else:
        raise Conflict(
            f"{database} has schema {found}, from a newer Stoker; this one knows up to "
            f"{migrate.head()}. Install that version, or restore a backup."
        )


@app.command("backup")
def back_up(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="A new file, or a folder; by default in the home."),
    ] = None,
    db: options.Database = None,
) -> None:
    """Copy the database to a file, also while the server runs."""
    from stoker.store import backup, migrate

    with opened(db) as (settings, database):
        if (schema := migrate.current(database)) is None:
            raise BadInput(f"{database} holds nothing to back up. Check STOKER_HOME, or give --db.")
        if file is None or file.is_dir():
            file = backup.fresh_path(file or Home(settings.home).backups, schema)
        say(str(backup.save(database, file.absolute())))


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A backup.")],
    db: options.Database = None,
) -> None:
    """Replace the database with a backup, keeping a copy of it."""
    from stoker.store import migrate

    with opened(db) as (settings, database), _alone(database, settings):
        if saved := migrate.restore(database, file.absolute(), Home(settings.home).backups):
            say(f"What the database held is now in {saved}.")
        say(f"Restored {database} from {file}.")


@contextmanager
def _alone(database: "Database", settings: "Settings") -> Iterator[None]:
    from stoker.store import migrate
    from stoker.store.leader import Leadership

    if migrate.current(database) is None:
        yield
        return
    leadership = Leadership(database, settings.lease)
    if (epoch := leadership.claim()) is None:
        raise Conflict(f"A server is using {database}. Stop it, then restore.")
    try:
        yield
    finally:
        leadership.resign(epoch)
