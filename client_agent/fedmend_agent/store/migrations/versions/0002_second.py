"""The second schema: held-out cases, secure aggregation, the privacy ledger, sources and runs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _add_grant_and_task_state()
    _add_privacy_ledger()
    _add_sources_and_runs()


def _add_grant_and_task_state() -> None:
    for name in ("holdout_size", "lost_count"):
        op.add_column("grants", sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
    op.create_table(
        "aggregation_states",
        sa.Column("study", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("origin", sa.LargeBinary(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("study"),
    )
    op.add_column("pins", sa.Column("number", sa.Integer(), nullable=False, server_default="0"))
    op.add_column(
        "cases", sa.Column("is_tallied", sa.Boolean(), nullable=False, server_default="1")
    )
    op.create_table(
        "case_leases",
        sa.Column("grant", sa.String(), primary_key=True),
        sa.Column("reader", sa.String(), primary_key=True),
        sa.Column("deciding", sa.Boolean(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
    )
    for column in (
        sa.Column("has_ended", sa.Boolean(), nullable=False, server_default="0"),
        sa.Column("rerun_count", sa.Integer(), nullable=False, server_default="0"),
    ):
        op.add_column("participations", column)


def _add_privacy_ledger() -> None:
    op.create_table(
        "privacy_accounts",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("definition", sa.String(), nullable=False),
        sa.Column("secret", sa.LargeBinary(), nullable=False),
        sa.Column("opened_at", sa.DateTime(), nullable=False),
        sa.Column("is_superseded", sa.Boolean(), nullable=False),
        sa.Column("is_closed", sa.Boolean(), nullable=False),
        sa.Column("training", sa.Double(), nullable=False),
        sa.Column("holdout", sa.Double(), nullable=False),
        sa.Column("tally", sa.Double(), nullable=False),
        sa.Column("split_digest", sa.LargeBinary(), nullable=False),
        sa.Column("pin_count", sa.Integer(), nullable=False),
        sa.Column("extra_limit", sa.Double(), nullable=False),
        sa.Column("withholds_tallies", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "privacy_links",
        sa.Column("study", sa.String(), primary_key=True),
        sa.Column("account", sa.Integer(), sa.ForeignKey("privacy_accounts.id"), nullable=False),
    )
    op.create_table(
        "privacy_charges",
        sa.Column("account", sa.Integer(), sa.ForeignKey("privacy_accounts.id"), primary_key=True),
        sa.Column("request_digest", sa.LargeBinary(), primary_key=True),
        sa.Column("reply_digest", sa.LargeBinary(), primary_key=True),
        sa.Column("noise_scale", sa.Double(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "privacy_patients",
        sa.Column("account", sa.Integer(), sa.ForeignKey("privacy_accounts.id"), primary_key=True),
        sa.Column("patient", sa.String(), primary_key=True),
        sqlite_with_rowid=False,
    )


def _add_sources_and_runs() -> None:
    op.create_table(
        "source_sizes",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("row_count", sa.Integer(), nullable=False),
    )
    op.create_table("accepted_mismatches", sa.Column("version", sa.Integer(), primary_key=True))
    op.create_table(
        "case_features",
        sa.Column("digest", sa.String(), primary_key=True),
        sa.Column("features", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("recorded_at", sa.DateTime(), nullable=False),
        sa.Column("copy_id", sa.LargeBinary(), nullable=False),
        sa.Column("end_position", sa.Integer()),
        sa.Column("is_restore", sa.Boolean(), nullable=False),
    )
