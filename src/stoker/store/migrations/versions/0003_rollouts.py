"""Rollouts."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "rollouts",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "model",
            sa.Text,
            sa.ForeignKey("models.name", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("running", sa.Boolean, nullable=False, index=True),
        sa.Column("cancelled", sa.Boolean, nullable=False),
        sa.Column("view", sa.Text, nullable=False),
        sa.Column("spec", sa.Text, nullable=False),
        sa.Column("refresh", sa.Text, nullable=False),
        sa.Column("baseline", sa.Text),
        sqlite_autoincrement=True,
    )
