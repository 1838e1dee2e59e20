"""Keeps each grant's offer with its receipt, to resubmit if the coordinator loses the grant."""

from sqlalchemy import select

from fedmend.v1.site_pb2 import SiteGrant, StudyNotice
from fedmend_agent.grants import offers
from fedmend_agent.store import Store
from fedmend_agent.store.outbound import StoredOffer


def merge_offers(store: Store, notice: StudyNotice) -> dict[int, SiteGrant]:
    """Store the offers in `notice`, and return all stored offers of its study, by stage.

    A restored coordinator may offer other terms for a stage whose worklist the site already has.
    The first offer is then kept, as only its receipt pays for that worklist.
    """
    with store.read() as session:
        query = select(StoredOffer.stage, StoredOffer.message).filter_by(study=notice.uid)
        stored = {stage: SiteGrant.FromString(message) for stage, message in session.execute(query)}
    for grant in notice.grants:
        offer, previous = SiteGrant(), stored.get(grant.stage)
        offer.CopyFrom(grant)
        offer.state, offer.reviewed = SiteGrant.OFFERED, 0
        offer.ClearField("tally")
        is_conflict = previous is not None and not has_equal_terms(previous, offer)
        if offer == previous or (
            is_conflict and offers.has_worklist(store, notice.uid, grant.stage)
        ):
            continue
        with store.write() as session:
            message = offer.SerializeToString()
            session.merge(StoredOffer(study=notice.uid, stage=grant.stage, message=message))
        stored[grant.stage] = offer
    return stored


def has_equal_terms(first: SiteGrant, second: SiteGrant) -> bool:
    """Return whether both grants have the terms that a receipt covers in common."""
    names = "reviews", "random_slice", "label_quotas", "holdout_reviews"
    return all(getattr(first, name) == getattr(second, name) for name in names)
