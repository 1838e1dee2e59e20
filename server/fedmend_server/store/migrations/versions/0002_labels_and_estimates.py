"""Add label quotas, error estimates, privacy spending, holds, and the state of a restore."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table, name, column_type, default in (
        ("accounts", "is_confirmed", sa.Boolean(), sa.true()),
        ("grants", "label_quotas", sa.JSON(), "[]"),
        ("grants", "holdout_reviews", sa.Integer(), "0"),
        ("studies", "privacy_spent", sa.JSON(), "{}"),
        ("studies", "holds", sa.JSON(), "{}"),
        ("studies", "unreconciled_sites", sa.JSON(), "[]"),
        ("studies", "overdraft", sa.BigInteger(), "0"),
        ("studies", "rerun_count", sa.Integer(), "0"),
    ):
        op.add_column(table, sa.Column(name, column_type, nullable=False, server_default=default))
    op.add_column("results", sa.Column("errors", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("results", sa.Column("row_counts", sa.JSON(none_as_null=True), nullable=True))
    op.create_table(
        "agent_runs",
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("log_position", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("site", name="agent_runs_pk"),
    )
