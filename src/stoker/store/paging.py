"""Lists of things that belong to keys, a page at a time."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from stoker.spec.errors import BadInput
from stoker.spec.keys import Key


def owner_of(key: Key | None) -> int:
    """Callers who needed no key are all one owner."""
    return key.id if key else 0


def visible_to(table: sa.Table, key: Key | None) -> sa.ColumnElement[bool]:
    return sa.true() if key and key.admin else table.c.owner == owner_of(key)


def page(
    conn: Connection,
    table: sa.Table,
    key: Key | None,
    *filters: sa.ColumnElement[bool],
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> tuple[Sequence[sa.Row[Any]], bool]:
    """The rows that follow the one with the id `after`, and whether there are more."""
    number, mine = table.c.number, visible_to(table, key)
    query = sa.select(table).where(mine, *filters)
    if after:
        mark = conn.scalar(sa.select(number).where(mine, table.c.id == after))
        if mark is None:
            raise BadInput(f"`after` names {after[:100]!r}, which does not exist.", param="after")
        query = query.where(number < mark if newest_first else number > mark)
    query = query.order_by(number.desc() if newest_first else number).limit(limit + 1)
    rows = conn.execute(query).all()
    return rows[:limit], len(rows) > limit
