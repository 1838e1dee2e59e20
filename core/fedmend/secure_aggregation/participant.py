"""A site's side of the protocol. It trusts nothing in a request."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError
from fedmend.secure_aggregation import messages, shamir
from fedmend.secure_aggregation.encoding import Words
from fedmend.secure_aggregation.identity import Identity
from fedmend.secure_aggregation.masks import apply_masks, derive_key, derive_pair_secret, hash_parts
from fedmend.secure_aggregation.messages import Exchange, Request, Roster, get_filled_rows
from fedmend.secure_aggregation.site_state import (
    MaskedRound,
    SharedRound,
    SiteState,
    generate_secret,
)

_RANDOM_BYTES_PER_ELEMENT = 48


@dataclass(frozen=True)
class Release:
    """The terms on which a site contributes to one sum."""

    threshold: int
    """The fewest inputs in any sum that includes this one, derived from the verified roster."""
    repeat_index: int = 0
    """Zero the first time that the site contributes to a round, and otherwise unique in the study.
    An input's noise must depend on it: equal noise would cancel between two attempts' sums."""
    shares_noise: bool = False
    """Whether the site has verified that its peers are real, and so relies on their noise."""


@dataclass(frozen=True)
class InputSource:
    """A site's input to the round of a MASK request."""

    task_digest: bytes
    """Covers the model and the layout of the words."""
    word_count: int
    compute_words: Callable[[Release], Words]
    """Returns a new array. It is not called if the site is not in the round's roster."""


class Participant:
    """Answers requests for the site named `site`, whose `identity` derives from its state."""

    def __init__(self, site: str, identity: Identity, state: SiteState, request: Request) -> None:
        if site not in request.members:
            raise InvalidError(f"the members of the secure sum do not include {site}")
        member_index = request.members.index(site)
        self._identity, self._state, self._request = identity, state, request
        self._group = next(group for group in request.groups if member_index < group.stop)
        self._members = request.members[self._group]
        self._index = member_index - self._group.start
        names = "\n".join(self._members)
        self._group_digest = hash_parts("group", request.study_digest, request.stage, names)

    def compute_reply(self, source: InputSource | None) -> Arrays:
        """Return the reply, and update the state in place. Store the state before sending.

        `source` is needed for MASK. Repeating a request gives the same reply. Raises InvalidError
        if the request breaks the protocol; the changes to the state must then be discarded.
        """
        request, word_count = self._request, source.word_count if source else 0
        fields = messages.get_reply_fields(request.exchange, len(request.members), word_count)
        reply = {name: np.zeros(field.shape, np.uint8) for name, field in fields.items()}
        match request.exchange:
            case Exchange.SHARES:
                self._share_secrets(reply["encrypted_shares"])
            case Exchange.MASK if source and (words := self._mask_input(source)) is not None:
                reply |= {"has_input": np.ones(1, np.uint8), "masked_input": words.view(np.uint8)}
            case Exchange.CONFIRM if masked := self._commit_to_survivors():
                signature = self._identity.sign_message(_hash_survivors(masked))
                reply["signature"] = _to_array(signature)
            case Exchange.UNMASK:
                self._release_shares(reply["released_shares"])
                self._share_secrets(reply["encrypted_shares"])
        reply["keys"] = _to_array(self._build_keys(self._state.advertised_secret))
        return reply

    # Keys

    def _build_keys(self, round_secret: bytes) -> bytes:
        identity, (_, mask_secret) = self._identity, _derive_secrets(round_secret)
        statement = self._build_key_statement(self._index, identity.public_channel_key)
        mask_key = X25519PrivateKey.from_private_bytes(mask_secret).public_key().public_bytes_raw()
        signature = identity.sign_message(statement)
        return identity.public_key + identity.public_channel_key + signature + mask_key

    def _build_key_statement(self, index: int, channel_key: bytes) -> bytes:
        """Return what the site `index` signs to join this stage's group with `channel_key`."""
        return self._group_digest + bytes([index]) + channel_key

    def _verify_roster(self, roster: Roster) -> None:
        """Check the size and signatures of `roster`, and pin the identity keys that are new."""
        if len(roster.keys) < roster.threshold:
            raise InvalidError(
                f"the roster has {len(roster.keys)} of {len(roster.members)} members, "
                f"but needs {roster.threshold}"
            )
        for index, keys in roster.keys.items():
            peer, identity_key = roster.members[index], keys[messages.IDENTITY_KEY]
            statement = self._build_key_statement(index, keys[messages.CHANNEL_KEY])
            signature = keys[messages.KEY_SIGNATURE]
            if not self._identity.is_signature_valid(identity_key, signature, statement):
                raise InvalidError(f"the signature of {peer!r} on the roster is invalid")
            if self._state.pinned_keys.setdefault(peer, identity_key) != identity_key:
                raise InvalidError(
                    f"the identity key of {peer!r} differs from the one first seen; if that site "
                    "confirms that it has a new directory, run `client_agent peers --forget`"
                )
        self._state.members = roster.members

    # Shares

    def _share_secrets(self, encrypted_shares: Array) -> None:
        """Bind the advertised secret to the request's roster, and fill in `encrypted_shares`."""
        state, roster = self._state, self._request.get_roster(self._group)
        if not state.shared or state.shared.roster_digest != roster.digest:
            if roster.keys.get(self._index) != self._build_keys(state.advertised_secret):
                return
            self._verify_roster(roster)
            state.shared = SharedRound(secret=state.advertised_secret, roster_digest=roster.digest)
            state.advertised_secret = generate_secret()
        seed_shares, key_shares = _split_secrets(state.shared.secret, roster)
        for index, seed_share, key_share in zip(roster.keys, seed_shares, key_shares, strict=True):
            channel = self._identity.get_channel(roster.keys[index][messages.CHANNEL_KEY])
            header = roster.digest + bytes([self._index, index])
            encrypted_shares[index] = _to_array(channel.encrypt(seed_share + key_share, [header]))

    def _decrypt_shares(self, roster: Roster) -> dict[int, bytes]:
        """Return this site's shares by sender. Each authenticates its sender's view of `roster`."""
        table, shares = self._request.tables["encrypted_shares"][self._group, self._index], {}
        for index, ciphertext in get_filled_rows(table).items():
            try:
                channel = self._identity.get_channel(roster.keys[index][messages.CHANNEL_KEY])
                header = roster.digest + bytes([index, self._index])
                shares[index] = channel.decrypt(ciphertext, [header])
            except KeyError, InvalidTag:
                peer = roster.members[index]
                raise InvalidError(f"the shares of {peer!r} are not for this roster") from None
        return shares

    # The masked input

    def _mask_input(self, source: InputSource) -> Words | None:
        state, roster = self._state, self._request.get_roster(self._group)
        rounds = [state.shared, state.masked]
        known = next((r for r in rounds if r and r.roster_digest == roster.digest), None)
        if not known or self._index not in (shares := self._decrypt_shares(roster)):
            return None
        self._verify_roster(roster)  # Pins again any key that was forgotten meanwhile.
        if len(shares) < roster.threshold:
            raise InvalidError(
                f"{len(shares)} sites shared their secrets, but the roster needs {roster.threshold}"
            )
        view_digest = roster.hash_view(list(shares), source.task_digest)
        if isinstance(known, MaskedRound) and known.view_digest != view_digest:
            raise InvalidError("this site has masked the round for another model or other sites")
        repeat_index = known.repeat_index if isinstance(known, MaskedRound) else self._count_input()
        words = source.compute_words(Release(roster.threshold, repeat_index))
        input_digest = blake3(words.view(np.uint8).data, key=known.secret).digest()
        if isinstance(known, SharedRound):
            state.shared = None
            state.masked = MaskedRound(
                secret=known.secret,
                roster_digest=roster.digest,
                view_digest=view_digest,
                input_digest=input_digest,
                repeat_index=repeat_index,
                threshold=roster.threshold,
                members=roster.members,
                shares=shares,
            )
        elif known.input_digest != input_digest:
            return None  # Two inputs under one mask would reveal their difference.

        seed, mask_secret = _derive_secrets(known.secret)
        private_key = X25519PrivateKey.from_private_bytes(mask_secret)
        added, subtracted = [seed], list[bytes]()
        for index in shares.keys() - {self._index}:
            peer_key = roster.keys[index][messages.MASK_KEY]
            secret = derive_pair_secret(private_key, self._index, peer_key, index)
            (added if self._index < index else subtracted).append(secret)
        apply_masks(words, view_digest, added, subtracted)
        return words

    def _count_input(self) -> int:
        """Record a new input to the request's round, and return its `Release.repeat_index`."""
        state, position = self._state, (self._request.stage, self._request.round)
        if position > state.last_position:
            state.last_position = position
            return 0
        state.repeat_count += 1
        return state.repeat_count

    # Unmasking

    def _commit_to_survivors(self) -> MaskedRound | None:
        """Record the request's list of inputs as final. Return None if this site's is not in it."""
        masked = self._state.masked
        survivors = tuple(get_filled_rows(self._request.tables["has_input"][self._group]))
        if not masked or masked.members != self._members or self._index not in survivors:
            return None
        if len(survivors) < masked.threshold or not masked.shares.keys() >= {*survivors}:
            raise InvalidError(
                f"a sum needs {masked.threshold} of the sites that shared their secrets, "
                f"got {[self._members[index] for index in survivors]}"
            )
        if masked.survivors not in (None, survivors):
            raise InvalidError("this site has accepted another list of inputs for the round")
        masked.survivors = survivors
        return masked

    def _release_shares(self, released_shares: Array) -> None:
        """Fill in a share of each survivor's self-mask seed, and of each dropout's mask key."""
        if not (masked := self._commit_to_survivors()):
            return
        survivors = masked.survivors or ()
        # Without dropouts no mask key is released, so the list needs no signatures.
        if len(survivors) < len(masked.shares):
            self._verify_confirmations(masked)
        for index, shares in masked.shares.items():
            seed_share, key_share = shares[: shamir.ELEMENT_BYTES], shares[shamir.ELEMENT_BYTES :]
            released_shares[index] = _to_array(seed_share if index in survivors else key_share)

    def _verify_confirmations(self, masked: MaskedRound) -> None:
        statement, signatures = _hash_survivors(masked), self._request.tables["signature"]
        valid_count = sum(
            self._identity.is_signature_valid(key, signature, statement)
            for index, signature in get_filled_rows(signatures[self._group]).items()
            if index in (masked.survivors or ())
            and (key := self._state.pinned_keys.get(masked.members[index]))
        )
        if valid_count < masked.threshold:
            raise InvalidError(
                f"{valid_count} sites signed the list of inputs, but it needs {masked.threshold}"
            )


def _hash_survivors(masked: MaskedRound) -> bytes:
    return hash_parts("survivors", masked.view_digest, bytes(masked.survivors or ()))


def _derive_elements(round_secret: bytes, purpose: str, count: int) -> list[bytes]:
    size = _RANDOM_BYTES_PER_ELEMENT
    stream = derive_key(round_secret, purpose, length=count * size)
    return [shamir.reduce_to_element(stream[i * size : (i + 1) * size]) for i in range(count)]


def _derive_secrets(round_secret: bytes) -> list[bytes]:
    """Return the round's self-mask seed and its private X25519 mask key."""
    return _derive_elements(round_secret, "secrets", 2)


def _split_secrets(round_secret: bytes, roster: Roster) -> list[list[bytes]]:
    """Return the shares of each of `_derive_secrets`, in the order of `roster.keys`."""
    purposes = "seed polynomial", "key polynomial"
    return [
        shamir.split_secret(
            secret, _derive_elements(round_secret, purpose, roster.threshold - 1), roster.keys
        )
        for secret, purpose in zip(_derive_secrets(round_secret), purposes, strict=True)
    ]


def _to_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)
