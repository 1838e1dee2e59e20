"""The table definitions. Any change needs a migration; a test compares the two."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
    true,
)

from fedmend.sql import UtcDateTime


def _create_study_id_column() -> Column[str]:
    return Column("study_id", Text, ForeignKey("studies.id"), primary_key=True)


metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
        "ix": "%(table_name)s_%(column_0_name)s_ix",
    }
)

# One row. Each new leader increments `epoch`, and can write only while it is unchanged.
leader = Table(
    "leader",
    metadata,
    Column("database_id", Text, primary_key=True),
    Column("epoch", Integer, nullable=False),
)

accounts = Table(
    "accounts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("created_at", UtcDateTime, nullable=False),
    Column("invitation_hash", Text),
    Column("invitation_expires_at", UtcDateTime),
    Column("credential_hash", Text, unique=True),
    Column("credential_set_at", UtcDateTime),
    Column("revoked_at", UtcDateTime),
    Column("is_confirmed", Boolean, nullable=False, server_default=true()),
)

# The last agent process of each site. It outlives the site's credential.
agent_runs = Table(
    "agent_runs",
    metadata,
    Column("site", Text, primary_key=True),
    Column("id", Text, nullable=False),
    Column("log_position", BigInteger, nullable=False),
)

studies = Table(
    "studies",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("spec", Text, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("receipt_key", Text, nullable=False),
    Column("request_id", Text, nullable=False),
    Column("needs_approval", Boolean, nullable=False),
    Column("test_file", Text),
    Column("budget", BigInteger, nullable=False),
    Column("created_at", UtcDateTime, nullable=False),
    Column("started_at", UtcDateTime),
    Column("paused_at", UtcDateTime),
    Column("cancelled_at", UtcDateTime),
    Column("state", Text, nullable=False),
    Column("files", JSON, nullable=False),
    Column("privacy_spent", JSON, nullable=False, server_default="{}"),
    Column("holds", JSON, nullable=False, server_default="{}"),
    Column("unreconciled_sites", JSON, nullable=False, server_default="[]"),
    Column("overdraft", BigInteger, nullable=False, server_default="0"),
    Column("rerun_count", Integer, nullable=False, server_default="0"),
)

members = Table(
    "members",
    metadata,
    _create_study_id_column(),
    Column("site", Text, primary_key=True),
    Column("standing", Text, nullable=False),
)

grants = Table(
    "grants",
    metadata,
    _create_study_id_column(),
    Column("stage", Integer, primary_key=True),
    Column("site", Text, primary_key=True),
    Column("reviews", Integer, nullable=False),
    Column("random_slice", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("reviewed", Integer, nullable=False),
    Column("tally", JSON(none_as_null=True)),
    Column("deadline", UtcDateTime),
    Column("label_quotas", JSON, nullable=False, server_default="[]"),
    Column("holdout_reviews", Integer, nullable=False, server_default="0"),
    CheckConstraint("0 <= reviewed AND reviewed <= reviews", name="grants_reviewed_ck"),
)

# The metrics of each stage's model, and the selection that followed.
results = Table(
    "results",
    metadata,
    _create_study_id_column(),
    Column("stage", Integer, primary_key=True),
    Column("at", UtcDateTime, nullable=False),
    Column("spent", BigInteger, nullable=False),
    Column("metrics", JSON(none_as_null=True)),
    Column("selection", JSON(none_as_null=True)),
    Column("situation_file", Text),
    Column("errors", JSON(none_as_null=True)),
    Column("row_counts", JSON(none_as_null=True)),
)

# Append-only: triggers in the migration reject updates and deletions.
audit_log = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("at", UtcDateTime, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("study", Text, nullable=False, index=True),
    Column("site", Text, nullable=False, index=True),
    Column("detail", Text, nullable=False),
)
