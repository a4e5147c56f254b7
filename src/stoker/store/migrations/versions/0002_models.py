"""Models, their releases and replicas, and events."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("spec", sa.Text, nullable=False),
        sa.Column("declared", sa.Text, nullable=False),
        sa.Column("named", sa.Text),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("desire", sa.Text, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("settled", sa.Integer, nullable=False),
        sa.Column("release", sa.Integer),
        sa.Column("served", sa.Boolean, nullable=False),
        sa.Column("wanted", sa.Integer, nullable=False),
        sa.Column("plan", sa.Text),
        sa.Column("rollout", sa.Integer),
        sa.Column("step", sa.Text),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("failed", sa.Boolean, nullable=False),
        sa.Column("permanent", sa.Boolean, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("error_param", sa.Text),
    )
    op.create_table(
        "releases",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("model", sa.Text, nullable=False, index=True),
        sa.Column("release", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("turn", sa.Integer),
        sa.Column("capabilities", sa.Text),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, nullable=False, index=True),
        sa.Column("release", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
        sa.Column("url", sa.Text),
        sa.Column("endpoint", sa.Text),
        sa.Column("node", sa.Text),
        sa.Column("pid", sa.Integer),
        sa.Column("detail", sa.Text, nullable=False),
        sa.Column("faulty", sa.Boolean, nullable=False),
        sa.Column("adapters", sa.Text, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("level", sa.Text, nullable=False),
        sa.Column("model", sa.Text, index=True),
        sa.Column("replica", sa.Text),
        sa.Column("message", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
