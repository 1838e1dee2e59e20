"""Convert between the ledger's `Grant` and the `SiteGrant` message."""

from dataclasses import asdict
from datetime import UTC

from fedmend.errors import InvalidError
from fedmend.study.ledger import Grant, GrantState, LabelTally, Tally
from fedmend.v1.site_pb2 import SiteGrant

_STATE_BY_NUMBER = {number: GrantState[name] for name, number in SiteGrant.State.items() if number}
_MAX_EPOCH_SECONDS = 1 << 37  # In the year 6325, well within the range of datetime.


def encode_grant(grant: Grant, receipt: bytes = b"") -> SiteGrant:
    """Return `grant`, without its site name, as a message that carries `receipt`."""
    message = SiteGrant(
        stage=grant.stage,
        reviews=grant.reviews,
        random_slice=grant.random_slice,
        state=SiteGrant.State.Value(grant.state.name),
        reviewed=grant.reviewed,
        tally=SiteGrant.Tally(**asdict(grant.tally)) if grant.tally else None,
        reason=grant.reason,
        receipt=receipt,
        label_quotas=grant.label_quotas,
        holdout_reviews=grant.holdout_reviews,
    )
    if grant.deadline:
        message.expire_time.FromDatetime(grant.deadline)
    return message


def decode_grant(message: SiteGrant, site: str) -> Grant:
    """Return `message` as a grant of `site`. Raise InvalidError for a bad state or deadline."""
    if message.state not in _STATE_BY_NUMBER:
        raise InvalidError(f"the grant's `state` is unspecified or unknown: {message.state}")
    expiry = message.expire_time
    if not 0 <= expiry.seconds < _MAX_EPOCH_SECONDS or not 0 <= expiry.nanos < 10**9:
        raise InvalidError(
            f"the grant's `expire_time` is out of range: {expiry.seconds} s, {expiry.nanos} ns"
        )
    return Grant(
        stage=message.stage,
        site=site,
        reviews=message.reviews,
        random_slice=message.random_slice,
        reason=message.reason,
        state=_STATE_BY_NUMBER[message.state],
        reviewed=message.reviewed,
        tally=_decode_tally(message.tally) if message.HasField("tally") else None,
        deadline=expiry.ToDatetime(UTC) if message.HasField("expire_time") else None,
        label_quotas=tuple(message.label_quotas),
        holdout_reviews=message.holdout_reviews,
    )


def _decode_tally(message: SiteGrant.Tally) -> Tally:
    by_label = tuple(
        LabelTally(
            part.label, part.reviewed, part.changed, part.random_reviewed, part.random_changed
        )
        for part in message.by_label
    )
    return Tally(
        changed=message.changed,
        random_reviewed=message.random_reviewed,
        random_changed=message.random_changed,
        by_label=by_label,
        noisy_counts=tuple(message.noisy_counts),
        label_changes=tuple(message.label_changes),
    )
