"""The rules by which a study from a backup catches up with the work that its sites did since.

`grant_reports` returns each lost grant to the ledger. These rules make the study wait for that,
and then continue from the last stage that made grants.
"""

import secrets
from collections.abc import Set
from dataclasses import replace
from datetime import datetime

from fedmend.study.ledger import GrantState
from fedmend.study.tasks import Phase
from fedmend_server.domain import grants, lifecycle
from fedmend_server.domain.events import COORDINATOR_ACTOR
from fedmend_server.domain.study import Study, StudyChange


def prepare_restored_study(
    study: Study, enrolled_sites: Set[str], taken_at: datetime, now: datetime
) -> StudyChange:
    """Make a `study` from a backup taken at `taken_at` safe to continue, and pause it.

    Sites may have run steps after the backup, so no serial or seed is reused. Any of
    `enrolled_sites` that the study is open to may hold receipts of lost grants.
    """
    if study.cancelled_at:
        return study, ()
    serial = max(study.state.serial, int(now.timestamp() * 1e6))
    study = replace(study, state=replace(study.state, serial=serial), seed=secrets.randbits(63))
    if study.is_finished:  # The new serial matters if the last stage is run again.
        return study, ()
    states = {site: study.get_membership_state(site) for site in enrolled_sites}
    sites = frozenset(site for site, state in states.items() if state and not state.has_left)
    study = replace(study, paused_at=study.paused_at or taken_at, unreconciled_sites=sites)
    if study.state.phase is Phase.CORRECT:
        return study, ()
    return lifecycle.restart_stage(study, COORDINATOR_ACTOR, "restored from a backup")


def reconcile_site(study: Study, site: str) -> StudyChange:
    """Record that `site` has reported all its grants since the restore."""
    if site not in study.unreconciled_sites:
        return study, ()
    event = study.create_event(site, "member.reconcile", site=site)
    return replace(study, unreconciled_sites=study.unreconciled_sites - {site}), [event]


def skip_granted_stages(study: Study) -> StudyChange:
    """Move to the reviews of the last stage that has offers, and delete outdated proposals.

    Repeating such a stage would make its selection twice, and spend sites' privacy budgets again.
    Stage 1 is never skipped, because later stages need its feature scaling.
    """
    state, ledger = study.state, study.ledger
    offers = (grant for grant in ledger.grants if grant.state is not GrantState.PROPOSED)
    stage = max((grant.stage for grant in offers), default=0)
    if stage < state.stage or study.unreconciled_sites or study.is_finished or not study.results:
        return study, ()
    proposals = [grant for grant in ledger.grants if grant.state is GrantState.PROPOSED]
    if proposals:
        return grants.cancel_grants(study, COORDINATOR_ACTOR, proposals, "decided before a restore")
    if (stage, Phase.CORRECT) == (state.stage, state.phase):
        return study, ()
    state = replace(state.restart_stage(), stage=stage, phase=Phase.CORRECT)
    detail = f"to the reviews of stage {stage}, which was trained before a restore"
    event = study.create_event(COORDINATOR_ACTOR, "stage.skip", detail)
    return replace(study, state=state, files=lifecycle.get_persistent_files(study)), [event]
