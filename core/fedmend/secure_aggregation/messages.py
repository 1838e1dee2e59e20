"""The requests and replies of the protocol, as named arrays.

One request goes to every member. Its tables have a row for each member, which is all zeros if the
member sent nothing. In a reply, a field of zeros likewise means that the site abstains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError
from fedmend.secure_aggregation import groups
from fedmend.secure_aggregation.encoding import WORD_DTYPE
from fedmend.secure_aggregation.masks import hash_parts
from fedmend.secure_aggregation.shamir import ELEMENT_BYTES
from fedmend.study.spec import MIN_SECURE_SITES
from fedmend.study.tasks import PUBLIC, Field

PREFIX = "secure."
"""Starts the name of every array of a request."""
SIGNATURE_BYTES = 64
CIPHERTEXT_BYTES = 2 * ELEMENT_BYTES + 16
"""A share of each of a site's two secrets, and the AES-SIV tag."""

# The parts of a site's "keys". Only the mask key changes within a stage.
IDENTITY_KEY = slice(0, 32)
CHANNEL_KEY = slice(32, 64)
KEY_SIGNATURE = slice(64, 128)
MASK_KEY = slice(128, 160)


class Exchange(IntEnum):
    """One request and its replies. The values are a stored format."""

    KEYS = 0
    """Only advertises keys. Every other reply does so too, so this only starts a stage."""
    SHARES = 1
    """Sites share their secrets with the roster. Only starts a stage or a new attempt."""
    MASK = 2
    """Sites send their masked input."""
    CONFIRM = 3
    """Sites sign the list of inputs that arrived. Only if one did not arrive."""
    UNMASK = 4
    """Sites release shares for this round, and share their secrets for the next."""


_TABLE_NAMES = {
    Exchange.KEYS: (),
    Exchange.SHARES: ("keys",),
    Exchange.MASK: ("keys", "encrypted_shares"),
    Exchange.CONFIRM: ("has_input",),
    Exchange.UNMASK: ("keys", "has_input", "signature"),
}
_REPLY_FIELD_NAMES = {
    Exchange.KEYS: ("keys", "shares_noise"),
    Exchange.SHARES: ("keys", "encrypted_shares"),
    Exchange.MASK: ("masked_input", "has_input", "keys", "shares_noise"),
    Exchange.CONFIRM: ("keys", "signature"),
    Exchange.UNMASK: ("keys", "encrypted_shares", "released_shares"),
}


def declare_fields(member_count: int, word_count: int) -> dict[str, Field]:
    """Declare every field of any exchange, for `member_count` sites and `word_count` words."""
    group_size = groups.split_into_groups(member_count)[0].stop
    declarations: dict[str, tuple[tuple[int, ...], str]] = {
        "keys": ((MASK_KEY.stop,), "This site's public keys, and its signature."),
        "encrypted_shares": (
            (group_size, CIPHERTEXT_BYTES),
            "Shares of this site's masking secrets, each encrypted for one other site.",
        ),
        "has_input": ((1,), "Whether this site contributes to the round's sum."),
        "shares_noise": ((1,), "Whether this site adds only its part of the noise."),
        "masked_input": (
            (word_count * WORD_DTYPE.itemsize,),
            "The round's training fields, under masks that cancel only in the sum over sites.",
        ),
        "signature": ((SIGNATURE_BYTES,), "This site's signature on the list of sites in the sum."),
        "released_shares": (
            (group_size, ELEMENT_BYTES),
            "For each site of the group, a share of one of its two masking secrets.",
        ),
    }
    return {
        name: Field(shape, "uint8", description, mechanism=PUBLIC)
        for name, (shape, description) in declarations.items()
    }


def get_reply_fields(exchange: Exchange, member_count: int, word_count: int) -> dict[str, Field]:
    """Declare a site's reply in `exchange`."""
    fields = declare_fields(member_count, word_count)
    return {name: fields[name] for name in _REPLY_FIELD_NAMES[exchange]}


def get_filled_rows(table: Array) -> dict[int, bytes]:
    """Return the rows of `table` that are not all zeros, by index."""
    content, size = table.tobytes(), table[:1].nbytes
    rows = (content[index * size : (index + 1) * size] for index in range(len(table)))
    return {index: row for index, row in enumerate(rows) if any(row)}


@dataclass(frozen=True)
class Roster:
    """The members of one group that take part in one attempt at a round."""

    members: tuple[str, ...]
    """The whole group."""
    keys: dict[int, bytes]
    """The "keys" of each site of the roster, by index in `members`."""
    digest: bytes
    """Covers the above, and the study, stage, round and attempt."""

    @property
    def threshold(self) -> int:
        """It exceeds the roster's size if the roster is too small."""
        return groups.compute_threshold(len(self.keys), len(self.members))

    def hash_view(self, sharer_indices: Sequence[int], task_digest: bytes) -> bytes:
        """Return the context of masks among the sites whose shares arrived, for one task."""
        return hash_parts("view", self.digest, bytes(sharer_indices), task_digest)


@dataclass(frozen=True)
class Request:
    """What the coordinator sends in one exchange."""

    study_digest: bytes
    """Identifies the study. Each side supplies its own; it is not sent."""
    stage: int
    round: int
    attempt: int
    """The number of earlier attempts in the stage that failed."""
    exchange: Exchange
    members: tuple[str, ...]
    """The sites of all groups, sorted by name."""
    tables: Arrays
    """Fields of earlier replies, as (members, ...) arrays."""

    def to_arrays(self) -> Arrays:
        """Return the arrays that a task carries. It has the stage and round already."""
        arrays: Arrays = {
            "header": np.array([self.exchange, self.attempt], np.int64),
            "members": np.frombuffer("\n".join(self.members).encode(), np.uint8),
            **{name: self.tables[name] for name in _TABLE_NAMES[self.exchange]},
        }
        return {PREFIX + name: values for name, values in arrays.items()}

    @classmethod
    def from_arrays(cls, study_digest: bytes, stage: int, round_index: int, arrays: Arrays) -> Self:
        """Parse the untrusted output of `to_arrays`, or raise InvalidError."""
        try:
            exchange_number, attempt = map(int, arrays[PREFIX + "header"])
            exchange = Exchange(exchange_number)
            members = tuple(arrays[PREFIX + "members"].tobytes().decode().split("\n"))
            tables = {name: arrays[PREFIX + name] for name in _TABLE_NAMES[exchange]}
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise InvalidError(f"the secure aggregation request is malformed: {error!r}") from None
        if len(members) < MIN_SECURE_SITES or list(members) != sorted({*members}):
            raise InvalidError(
                f"secure aggregation needs {MIN_SECURE_SITES} or more distinct members in name "
                f"order, got {[name[:40] for name in members[:20]]}"
            )
        fields = declare_fields(len(members), 0)
        for name, table in tables.items():
            if table.shape != (len(members), *fields[name].shape) or table.dtype != np.uint8:
                raise InvalidError(
                    f"the request's {name!r} is {table.dtype}{list(table.shape)}, "
                    f"but must be uint8{[len(members), *fields[name].shape]}"
                )
        return cls(study_digest, stage, round_index, attempt, exchange, members, tables)

    @cached_property
    def groups(self) -> list[slice]:
        return groups.split_into_groups(len(self.members))

    def get_roster(self, group: slice) -> Roster:
        """Return the roster of `group` in the "keys" table. In UNMASK it is the next round's."""
        members, table = self.members[group], self.tables["keys"][group]
        round_index = self.round + (self.exchange is Exchange.UNMASK)
        position = self.study_digest, self.stage, round_index, self.attempt
        digest = hash_parts("roster", *position, table.tobytes(), "\n".join(members))
        return Roster(members, get_filled_rows(table), digest)
