"""Brings a new or restored directory up to date with the coordinator's record of the site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmend.data.load_context import quote_text
from fedmend.errors import InvalidError
from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend.v1.site_pb2 import RecoverSiteResponse, StudyNotice
from fedmend.wire.grants import decode_grant
from fedmend_agent.grants import imports
from fedmend_agent.grants.local_grants import is_code_of_grant
from fedmend_agent.recovery import runs
from fedmend_agent.recovery.lost_grants import LostGrant
from fedmend_agent.recovery.lost_spending import recover_spending
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.work.participations import find_joined_spec


@dataclass(frozen=True)
class _JoinedStudy:
    notice: StudyNotice
    spec: StudySpec
    grants: list[Grant]

    @property
    def spent_fraction(self) -> float:
        return min(max(0.0, self.notice.budget_spent), 1 + self.notice.rerun_count)


class RecoveryPlan:
    """What `client_agent recover` will do. Only `apply_steps` writes; it is idempotent."""

    def __init__(
        self, store: Store, site_name: str, record: RecoverSiteResponse, paths: Sequence[Path]
    ) -> None:
        """Compare `store` with `record`. Raises InvalidError for a worklist of another site."""
        self._store, self._last_run = store, record.last_run
        self._studies = [
            _JoinedStudy(
                notice,
                StudySpec.from_definition(notice.definition, "the coordinator's study file"),
                [decode_grant(grant, site_name) for grant in notice.grants],
            )
            for notice in record.studies
        ]
        for study in self._studies:
            if find_joined_spec(store, study.notice.uid) not in (None, study.spec):
                raise InvalidError(
                    f"the coordinator's study file of {study.spec.name} differs from the one that "
                    "this site joined; nothing was recovered"
                )
        self.is_behind = not runs.contains_run(store, record.last_run)
        grants = [
            LostGrant(study.notice.uid, study.spec, grant)
            for study in self._studies
            for grant in study.grants
        ]
        for path in paths:
            self._assign_file(path, grants)
        self.grants = [lost for lost in grants if self._needs_recovery(lost)]

    @property
    def active_study_names(self) -> list[str]:
        studies = self._studies
        return [study.spec.name for study in studies if study.notice.state == StudyNotice.ACTIVE]

    def describe_steps(self) -> Iterator[str]:
        """Yield a line for each privacy account and each grant that will change."""
        for study in self._list_accounts_to_raise():
            yield (
                f"{study.spec.name}: the privacy ledger is raised to at least the "
                f"{study.spent_fraction:.0%} of its budget that the coordinator has received."
            )
        yield from (lost.describe_recovery(self._store) for lost in self.grants)

    def apply_steps(self, site_directory: SiteDirectory, reader: str | None) -> None:
        """Take the steps. The last one lets the agent connect."""
        with self._store.write() as session:
            # The newest study of a name gets the account that can still be drawn on.
            for study in reversed(self._list_accounts_to_raise()):
                recover_spending(
                    session,
                    study.notice.uid,
                    study.spec,
                    study.spent_fraction,
                    study.grants,
                    is_active=study.notice.state == StudyNotice.ACTIVE,
                )
        for lost in self.grants:
            lost.rebuild_grant(site_directory, self._store, reader)
        if self.is_behind:
            runs.adopt_run(self._store, self._last_run)
        site_directory.refusal_file.unlink(missing_ok=True)

    def _list_accounts_to_raise(self) -> list[_JoinedStudy]:
        return [
            study
            for study in self._studies
            if self.is_behind and study.spec.privacy.adds_noise and study.spent_fraction
        ]

    def _needs_recovery(self, lost: LostGrant) -> bool:
        grant, stored_count = lost.grant, lost.count_stored_reviews(self._store)
        if lost.rows_by_path:
            return True
        if stored_count is None:
            return grant.state.is_open or grant.reviewed > 0
        return self.is_behind and grant.reviewed > stored_count

    def _assign_file(self, path: Path, grants: Sequence[LostGrant]) -> None:
        rows = imports.read_rows(path, [study.spec for study in self._studies])
        if not (code := next((row.grant_code for row in rows if row.grant_code), None)):
            raise InvalidError(f"{path} has no `grant` column, so its grant cannot be identified")
        for lost in grants:
            if is_code_of_grant(code, lost.study_uid, lost.spec.name, lost.grant):
                lost.rows_by_path[path] = rows
                return
        raise InvalidError(f"{path} answers {quote_text(code)}, which is not a grant of this site")
