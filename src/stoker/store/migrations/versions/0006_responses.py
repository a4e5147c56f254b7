"""Stored responses, and the events of those that stream in the background."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Integer, nullable=False),
        sa.Column("parent", sa.Text, index=True),
        sa.Column("expires", sa.Double, nullable=False, index=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("runner", sa.Text, index=True),
        sa.Column("lease", sa.Double, nullable=False),
        sa.Column("takeovers", sa.Integer, nullable=False),
        sa.Column("inputs", sa.LargeBinary, nullable=False),
        sa.Column("outputs", sa.LargeBinary, nullable=False),
        sa.Column("document", sa.LargeBinary, nullable=False),
        sa.Column("request", sa.LargeBinary),
    )
    op.create_table(
        "response_events",
        sa.Column("response", sa.Text, primary_key=True),
        sa.Column("last", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("events", sa.LargeBinary, nullable=False),
    )
