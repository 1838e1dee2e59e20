"""Creates a grant's worklist from the site's data and the ranking of its last assessment."""

import logging

from fedmend.errors import ConflictError
from fedmend.study.ledger import Grant
from fedmend_agent.grants import offers, worklists
from fedmend_agent.work import participations, snapshots
from fedmend_agent.work.agent_context import AgentContext
from fedmend_agent.work.study_data import load_study_data

log = logging.getLogger(__name__)


def create_worklist(context: AgentContext, study_uid: str, grant: Grant) -> None:
    """Store the cases of `grant`. Raises RefusalError if the data must first be put right."""
    store = context.store
    if not (spec := participations.find_joined_spec(store, study_uid)):
        raise ConflictError(f"{grant} is for a study that this site has not joined")
    with store.read() as session:
        snapshot = snapshots.load_snapshot(session, study_uid)
    data = load_study_data(context.site_directory, store, spec)
    memory, assessed = snapshots.deserialize_memory(snapshot, data.row_keys)
    grant_name = offers.create_worklist(
        store,
        study_uid,
        spec,
        grant,
        data.dataset,
        held_out=data.holdout_mask,
        excluded=~assessed,
        memory=memory,
    )
    if not assessed.all():
        log.warning(
            "%s: grant %s leaves out %d rows, which have changed in the data or its mapping since "
            "they were ranked",
            spec.name,
            grant_name,
            (~assessed).sum(),
        )
    with store.read() as session:
        local_grant = worklists.get_grant(session, grant_name)
    if local_grant.state.is_open and not local_grant.size:
        log.info(
            "%s: grant %s has no rows left to review; run `client_agent grants finish`",
            spec.name,
            grant_name,
        )
        return
    log.info(
        "%s: grant %s asks for %d reviews; "
        "run `client_agent review`, or `client_agent grants export worklist.csv`",
        spec.name,
        grant_name,
        grant.reviews,
    )
