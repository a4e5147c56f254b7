"""The names of the routes, fields and features that a model's clients have used."""

from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy import Connection

from stoker.store.database import insert, metadata

features = sa.Table(
    "features",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
)


def record(conn: Connection, used: Iterable[tuple[str, str, str]]) -> None:
    """Each item is a model, a route and a name."""
    rows = [{"model": model, "route": route, "name": name} for model, route, name in sorted(used)]
    if rows:
        conn.execute(insert(conn, features).on_conflict_do_nothing(), rows)


def used(conn: Connection, model: str) -> dict[str, set[str]]:
    """Names by route."""
    found: dict[str, set[str]] = {}
    for row in conn.execute(sa.select(features).where(features.c.model == model)):
        found.setdefault(row.route, set()).add(row.name)
    return found


def forget(conn: Connection, model: str) -> None:
    conn.execute(features.delete().where(features.c.model == model))
