"""All accounts, cached in memory so that authentication never waits for the database."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property

from sqlalchemy import Connection

from fedmend.errors import ConflictError, InvalidError, LimitError, NotFoundError
from fedmend.names import describe_invalid_name
from fedmend.wire.credentials import DIGEST_PATTERN, generate_secret, hash_secret
from fedmend.wire.status import ForbiddenError, UnauthenticatedError
from fedmend_server import clock
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.domain.events import Event
from fedmend_server.limits import MAX_ACCOUNTS
from fedmend_server.store.accounts import load_accounts, save_account
from fedmend_server.store.cache import WriteThroughCache
from fedmend_server.store.database import Database

DEFAULT_INVITATION_TTL = timedelta(days=7)
_MAX_INVITATION_TTL = timedelta(days=365)


class AccountIndex:
    """An immutable set of accounts, indexed by name, credential hash and invitation hash."""

    def __init__(self, accounts: Iterable[Account]) -> None:
        """Index `accounts`. A later account replaces an earlier one of the same name."""
        self.by_name = {account.name: account for account in accounts}
        self.by_credential: dict[str, Account] = {}
        self.by_invitation: dict[str, Account] = {}
        for account in self.by_name.values():
            if account.credential_hash:
                self.by_credential[account.credential_hash] = account
            if account.invitation_hash:
                self.by_invitation[account.invitation_hash] = account

    @cached_property
    def active_sites(self) -> dict[str, datetime | None]:
        """The credential expiry of each unrevoked site. Cached for the status calls."""
        return {
            account.name: account.credential_expires_at
            for account in self.by_name.values()
            if account.role is Role.SITE and not account.revoked_at
        }

    @cached_property
    def unconfirmed_accounts(self) -> list[Account]:
        """The accounts that await confirmation, in name order. Cached for the status calls."""
        accounts = (account for _, account in sorted(self.by_name.items()))
        return [account for account in accounts if not (account.is_confirmed or account.revoked_at)]


class AccountRegistry(WriteThroughCache[AccountIndex]):
    """Authenticates, creates and revokes accounts. `actor` is the name in the audit log."""

    def __init__(self, database: Database, connection: Connection) -> None:
        super().__init__(database, self._load_value(connection))

    def _load_value(self, connection: Connection) -> AccountIndex:
        return AccountIndex(load_accounts(connection))

    def _save_value(self, connection: Connection, old: AccountIndex, new: AccountIndex) -> None:
        for name, account in new.by_name.items():
            if account is not old.by_name.get(name):
                save_account(connection, account)

    def list_accounts(self, *roles: Role) -> list[Account]:
        """Return the accounts that have one of `roles`, including revoked accounts."""
        return [account for account in self.value.by_name.values() if account.role in roles]

    def get_active_sites(self) -> Mapping[str, datetime | None]:
        """Return each unrevoked site's credential expiry, which is None before it enrolls."""
        return self.value.active_sites

    def get_revoked_sites(self) -> dict[str, datetime]:
        """Return each revoked site's time of revocation."""
        sites = self.list_accounts(Role.SITE)
        return {site.name: site.revoked_at for site in sites if site.revoked_at}

    def find_account(self, name: str) -> Account | None:
        """Return the account `name` in any role, or None."""
        return self.value.by_name.get(name)

    def get_account(self, name: str, *roles: Role) -> Account:
        """Return the account `name`. Raises NotFoundError unless it has one of `roles`."""
        account = self.find_account(name)
        if account is None or account.role not in roles:
            raise NotFoundError(f"no {' or '.join(roles)} is named {name[:80]!r}")
        return account

    def authenticate(self, credential: str) -> Account:
        """Return the account of `credential`.

        Raises UnauthenticatedError if the credential is unknown, revoked or expired, and
        ForbiddenError if the account is not confirmed.
        """
        account = self.value.by_credential.get(hash_secret(credential))
        if account is None:
            raise UnauthenticatedError("this coordinator does not know the credential")
        if account.revoked_at:
            raise UnauthenticatedError(f"{account.name} has been revoked")
        if (expires_at := account.credential_expires_at) and expires_at < clock.now():
            raise UnauthenticatedError(f"{account.name}'s credential expired; ask to be reinvited")
        if not account.is_confirmed:
            command = "site" if account.role is Role.SITE else "user"
            raise ForbiddenError(
                f"the coordinator was restored from a backup; {account.name} has no access until "
                f"its operator runs `fedmend {command} confirm {account.name}`"
            )
        return account

    async def invite_site(
        self, actor: str, name: str, ttl: timedelta, replace_existing: bool
    ) -> str:
        """Return a one-time enrollment token for the site `name`, valid for `ttl`.

        The site's previous token or credential becomes invalid. Raises ConflictError if it has an
        unrevoked credential, unless `replace_existing` is set.
        """
        if not timedelta(0) < ttl <= _MAX_INVITATION_TTL:
            raise InvalidError(
                f"an invitation's ttl must be positive and at most {_MAX_INVITATION_TTL.days} "
                f"days, got {ttl}"
            )
        token = generate_secret()

        def build_account() -> Account:
            return replace(
                self._create_blank_account(name, Role.SITE, replace_existing),
                invitation_hash=hash_secret(token),
                invitation_expires_at=clock.now() + ttl,
            )

        await self._commit_account(build_account, Event(actor, "site.invite", site=name))
        return token

    async def add_user(self, actor: str, name: str, role: Role, replace_existing: bool) -> str:
        """Create the user `name` with `role`, and return its credential.

        Raises ConflictError if it has an unrevoked credential, unless `replace_existing` is set.
        """
        credential = generate_secret()

        def build_account() -> Account:
            account = self._create_blank_account(name, role, replace_existing)
            return self._attach_credential(account, hash_secret(credential))

        event = Event(actor, "user.add", detail=f"{name} as {role}")
        await self._commit_account(build_account, event)
        return credential

    async def enroll_site(self, token: str, credential_hash: str) -> Account:
        """Redeem the invitation `token` by setting its site's `credential_hash`. Idempotent.

        Raises UnauthenticatedError if the token is unknown, used, expired or revoked.
        """

        def build_account() -> Account:
            account = self._get_invited_account(token)
            if account.credential_hash == credential_hash:
                return account
            if account.credential_hash:
                raise UnauthenticatedError("the invitation has been used; ask for a new one")
            if account.invitation_expires_at and account.invitation_expires_at < clock.now():
                raise UnauthenticatedError("the invitation has expired; ask for a new one")
            return self._attach_credential(account, credential_hash)

        name = self._get_invited_account(token).name
        await self._commit_account(build_account, Event(name, "site.enroll", site=name))
        return self.value.by_name[name]

    async def rotate_credential(self, account: Account, credential_hash: str) -> Account:
        """Set a new `credential_hash` on a site's authenticated `account`. Idempotent.

        Raises UnauthenticatedError if the account has changed since it was authenticated.
        """
        name = account.name

        def build_account() -> Account:
            current = self.value.by_name[name]
            if current.credential_hash == credential_hash:
                return current
            if current != account:
                raise UnauthenticatedError("the credential was replaced or revoked meanwhile")
            return self._attach_credential(current, credential_hash)

        await self._commit_account(build_account, Event(name, "site.rotate", site=name))
        return self.value.by_name[name]

    async def revoke_account(self, actor: str, account: Account, reason: str) -> None:
        """Revoke `account`, and write `reason` to the audit log. Idempotent."""

        def build_account() -> Account:
            current = self.value.by_name[account.name]
            return current if current.revoked_at else replace(current, revoked_at=clock.now())

        if account.role is Role.SITE:
            event = Event(actor, "site.revoke", site=account.name, detail=reason)
        else:
            event = Event(actor, "user.revoke", detail=f"{account.name} {reason}".strip())
        await self._commit_account(build_account, event)

    async def confirm_account(self, actor: str, account: Account) -> None:
        """Give a restored `account` its access back. Raises ConflictError if it has none to get."""

        def build_account() -> Account:
            current = self.value.by_name[account.name]
            if current.revoked_at or not current.credential_hash:
                state = "has been revoked" if current.revoked_at else "is not enrolled"
                raise ConflictError(f"{account.name} {state}, so it has no credential to confirm")
            return current if current.is_confirmed else replace(current, is_confirmed=True)

        if account.role is Role.SITE:
            event = Event(actor, "site.confirm", site=account.name)
        else:
            event = Event(actor, "user.confirm", detail=f"{account.name} as {account.role}")
        await self._commit_account(build_account, event)

    async def _commit_account(self, build_account: Callable[[], Account], event: Event) -> None:
        """Call `build_account` under the write lock, and commit a changed result with `event`."""

        def upsert_account(index: AccountIndex) -> tuple[AccountIndex, list[Event]]:
            account = build_account()
            if account is index.by_name.get(account.name):
                return index, []
            return AccountIndex([*index.by_name.values(), account]), [event]

        await self.apply_rule(upsert_account)

    def _get_invited_account(self, token: str) -> Account:
        account = self.value.by_invitation.get(hash_secret(token))
        if account is None or account.revoked_at:
            raise UnauthenticatedError("the invitation is unknown, replaced or revoked")
        return account

    def _create_blank_account(self, name: str, role: Role, replace_existing: bool) -> Account:
        """Return an account without secrets, if `name` is unused or its account is replaceable."""
        if message := describe_invalid_name(name):
            raise InvalidError(message)
        accounts = self.value.by_name.values()
        existing = next((other for other in accounts if other.name.lower() == name.lower()), None)
        if existing is None:
            if len(accounts) >= MAX_ACCOUNTS:
                raise LimitError(f"a coordinator has at most {MAX_ACCOUNTS:,} sites and users")
            return Account(name, role, clock.now())
        if existing.name != name or (existing.role is Role.SITE) != (role is Role.SITE):
            raise ConflictError(f"the name is taken by the {existing.role} {existing.name}")
        if existing.credential_hash and not existing.revoked_at and not replace_existing:
            raise ConflictError(f"{name} already has a credential; use --replace to cancel it")
        return Account(name, role, existing.created_at)

    def _attach_credential(self, account: Account, credential_hash: str) -> Account:
        if not re.fullmatch(DIGEST_PATTERN, credential_hash):
            # The value is not quoted, because a faulty client may have sent the credential itself.
            raise InvalidError("`credential_digest` must be a SHA-256 in lower-case hex")
        if credential_hash in self.value.by_credential:
            raise InvalidError("the credential is in use; make a new random one")
        return replace(account, credential_hash=credential_hash, credential_set_at=clock.now())
