"""The coordinator's side of the protocol, as pure functions of a state that is a dict of arrays.

The state has "progress" (the next exchange and the attempt) and the tables of the next request.
Between MASK and UNMASK it also has each group's masked sum, and what is needed to unmask it. A
group that has too few sites is left out of a round. If all are, a new attempt starts.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError
from fedmend.secure_aggregation import messages, shamir
from fedmend.secure_aggregation.encoding import WORD_DTYPE, Words
from fedmend.secure_aggregation.groups import compute_min_roster_size, compute_threshold
from fedmend.secure_aggregation.masks import apply_masks, derive_pair_secret
from fedmend.secure_aggregation.messages import Exchange, Request, get_filled_rows
from fedmend.study.tasks import Replies


@dataclass(frozen=True)
class GroupSum:
    """The sum modulo 2³² of the inputs of `sites`, which belong to one group."""

    sites: tuple[str, ...]
    threshold: int
    words: Words


def build_request(
    state: Arrays, study_digest: bytes, stage: int, round_index: int, members: tuple[str, ...]
) -> Request:
    """Return the next request. `state` is empty when a stage begins."""
    exchange, attempt = map(int, state.get("progress", (Exchange.KEYS, 0)))
    return Request(study_digest, stage, round_index, attempt, Exchange(exchange), members, state)


def apply_replies(
    request: Request, replies: Sequence[Replies], task_digest: bytes = b""
) -> tuple[Arrays, list[GroupSum]]:
    """Return the next state, and the round's sums if the `replies` to `request` completed it.

    `replies` match `messages.get_reply_fields`. `task_digest` is needed for MASK, and is that of
    the sites' `InputSource`.
    """
    received = _collect_tables(request, replies)
    for group in request.groups:
        _require_rows(received["keys"][group], compute_min_roster_size(group.stop - group.start))
    sums: list[GroupSum] = []
    match request.exchange:
        case Exchange.KEYS:
            return _start_attempt(received, request.attempt), sums
        case Exchange.SHARES:
            state = _accept_shares(request, received)
        case Exchange.MASK:
            state = _accept_inputs(request, received, replies, task_digest)
        case Exchange.CONFIRM:
            state = _accept_signatures(request, received)
        case Exchange.UNMASK:
            sums = _unmask_sums(request, received["released_shares"])
            state = _accept_shares(request, received) if sums else None
    return state or _start_attempt(received, request.attempt + 1), sums


def _collect_tables(request: Request, replies: Sequence[Replies]) -> Arrays:
    """Return every field of `replies` except the masked input, as a (members, ...) table."""
    fields = messages.get_reply_fields(request.exchange, len(request.members), 0)
    tables = {
        name: np.zeros((len(request.members), *field.shape), np.uint8)
        for name, field in fields.items()
        if name != "masked_input"
    }
    index_by_site = {site: index for index, site in enumerate(request.members)}
    for block in replies:
        for name, table in tables.items():
            table[[index_by_site[site] for site in block.sites]] = block.arrays[name]
    return tables


def _require_rows(table: Array, min_count: int) -> bool:
    """Return whether `table` has `min_count` filled rows. If it has fewer, clear it in place."""
    if not (has_enough := len(get_filled_rows(table)) >= min_count):
        table[:] = 0
    return has_enough


def _encode_progress(exchange: Exchange, attempt: int) -> Arrays:
    return {"progress": np.array([exchange, attempt], np.int64)}


def _start_attempt(received: Arrays, attempt: int) -> Arrays:
    # Only the sites that have just replied form the roster, so one that fails is not asked again.
    exchange = Exchange.SHARES if received["keys"].any() else Exchange.KEYS
    return _encode_progress(exchange, attempt) | {"keys": received["keys"]}


def _accept_shares(request: Request, received: Arrays) -> Arrays | None:
    keys, shares = request.tables["keys"], received["encrypted_shares"]
    shares[~keys.any(1)] = 0
    for group in request.groups:
        _require_rows(shares[group], request.get_roster(group).threshold)
    if not shares.any():
        return None
    tables = {"keys": keys, "encrypted_shares": shares}
    return _encode_progress(Exchange.MASK, request.attempt) | tables


def _accept_inputs(
    request: Request, received: Arrays, replies: Sequence[Replies], task_digest: bytes
) -> Arrays | None:
    has_shared, has_input = request.tables["encrypted_shares"].any((1, 2)), received["has_input"]
    has_input[~has_shared] = 0
    view_digests, group_index_by_site = [], {}
    for group_index, group in enumerate(request.groups):
        roster = request.get_roster(group)
        if not _require_rows(has_input[group], roster.threshold):
            has_shared[group] = False
        sharer_indices = np.flatnonzero(has_shared[group]).tolist()
        view_digests.append(list(roster.hash_view(sharer_indices, task_digest)))
        for index in get_filled_rows(has_input[group]):
            group_index_by_site[roster.members[index]] = group_index
    if not has_input.any():
        return None
    masked_sums = np.zeros((len(request.groups), replies[0].arrays["masked_input"].shape[1]), "u1")
    for block in replies:
        for site, masked_input in zip(block.sites, block.arrays["masked_input"], strict=True):
            if site in group_index_by_site:
                total = masked_sums[group_index_by_site[site]].view(WORD_DTYPE)
                total += masked_input.view(WORD_DTYPE)
    has_dropouts = (has_shared != has_input.any(1)).any()
    exchange = Exchange.CONFIRM if has_dropouts else Exchange.UNMASK
    return _encode_progress(exchange, request.attempt) | {
        "keys": received["keys"],
        "has_input": has_input,
        "signature": np.zeros((len(request.members), messages.SIGNATURE_BYTES), np.uint8),
        "round_keys": request.tables["keys"],
        "has_shared": has_shared.astype(np.uint8),
        "view_digests": np.array(view_digests, np.uint8),
        "masked_sums": masked_sums,
    }


def _get_round_threshold(request: Request, group: slice) -> int:
    keys = request.tables["round_keys"][group]
    return compute_threshold(len(get_filled_rows(keys)), len(keys))


def _accept_signatures(request: Request, received: Arrays) -> Arrays | None:
    signatures, has_input = received["signature"], request.tables["has_input"].copy()
    signatures[~has_input.any(1)] = 0
    for group in request.groups:
        if not _require_rows(signatures[group], _get_round_threshold(request, group)):
            has_input[group] = 0
    if not has_input.any():
        return None
    tables = {"keys": received["keys"], "has_input": has_input, "signature": signatures}
    return request.tables | _encode_progress(Exchange.UNMASK, request.attempt) | tables


def _unmask_sums(request: Request, released_shares: Array) -> list[GroupSum]:
    sums = []
    released_shares[~request.tables["has_input"].any(1)] = 0
    for group_index, group in enumerate(request.groups):
        if _require_rows(released_shares[group], _get_round_threshold(request, group)):
            with suppress(InvalidError):  # A site advertised an invalid key.
                sums.append(_unmask_sum(request, group_index, released_shares[group]))
    return sums


def _unmask_sum(request: Request, group_index: int, released_shares: Array) -> GroupSum:
    """Remove the survivors' self-masks, and the masks that they share with dropouts."""
    tables, group = request.tables, request.groups[group_index]
    threshold = _get_round_threshold(request, group)
    holder_indices = list(get_filled_rows(released_shares))[:threshold]
    survivors = get_filled_rows(tables["has_input"][group])
    mask_keys = tables["round_keys"][group, messages.MASK_KEY]
    added: list[bytes] = []
    subtracted: list[bytes] = []
    for index in get_filled_rows(tables["has_shared"][group]):
        shares = [share.tobytes() for share in released_shares[holder_indices, index]]
        secret = shamir.combine_shares(holder_indices, shares)
        if index in survivors:
            subtracted.append(secret)
            continue
        private_key = X25519PrivateKey.from_private_bytes(secret)
        for survivor in survivors:
            peer_key = mask_keys[survivor].tobytes()
            pair_secret = derive_pair_secret(private_key, index, peer_key, survivor)
            (subtracted if survivor < index else added).append(pair_secret)
    words = tables["masked_sums"][group_index].view(WORD_DTYPE).copy()
    apply_masks(words, tables["view_digests"][group_index].tobytes(), added, subtracted)
    return GroupSum(tuple(request.members[group][index] for index in survivors), threshold, words)
