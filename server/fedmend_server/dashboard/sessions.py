"""Browser sign-in: a single-use code is exchanged for a session token. Both are only in memory."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from fedmend.wire.credentials import generate_secret, hash_secret
from fedmend.wire.status import UnauthenticatedError
from fedmend_server import clock
from fedmend_server.domain.accounts import Account
from fedmend_server.identity.account_registry import AccountRegistry

SIGN_IN_CODE_TTL = timedelta(minutes=10)
SESSION_TTL = timedelta(hours=12)
MAX_TOKENS_PER_ACCOUNT = 20
"""The limit on an account's sign-in codes, and on its sessions. A new one evicts the oldest."""


class RevokedError(UnauthenticatedError):
    """The token's account has been revoked, so signing in again cannot help."""


@dataclass(frozen=True)
class _TokenRecord:
    account: Account
    expires_at: datetime


class _TokenStore:
    """Tokens that identify an account for `ttl`. Only their hashes are kept."""

    def __init__(self, accounts: AccountRegistry, ttl: timedelta) -> None:
        self._accounts, self._ttl = accounts, ttl
        self._records_by_hash: dict[str, _TokenRecord] = {}

    def issue_token(self, account: Account) -> str:
        """Return a new token for `account`."""
        account_token_hashes = [
            token_hash
            for token_hash, record in self._records_by_hash.items()
            if record.account.name == account.name
        ]
        if len(account_token_hashes) >= MAX_TOKENS_PER_ACCOUNT:
            del self._records_by_hash[account_token_hashes[0]]
        token = generate_secret()
        self._records_by_hash[hash_secret(token)] = _TokenRecord(account, clock.now() + self._ttl)
        return token

    def authenticate(self, token: str) -> Account:
        """Return the account of `token`, or raise UnauthenticatedError with the cause.

        Any change to an account, such as a revocation, invalidates its tokens.
        """
        if (record := self._records_by_hash.get(hash_secret(token))) is None:
            raise UnauthenticatedError("you are not signed in")
        account = self._accounts.find_account(record.account.name)
        if account is None or account.revoked_at:
            raise RevokedError(f"the access of {record.account.name} has been revoked")
        if account != record.account:
            raise UnauthenticatedError(f"the credential of {account.name} has been replaced")
        if record.expires_at < clock.now():
            raise UnauthenticatedError("your session has expired")
        return account

    def find_account(self, token: str) -> Account | None:
        """Return the account of `token`, or None if the token is invalid. Raises RevokedError."""
        try:
            return self.authenticate(token)
        except RevokedError:
            raise
        except UnauthenticatedError:
            return None

    def revoke_token(self, token: str) -> None:
        """Invalidate `token`, if it exists."""
        self._records_by_hash.pop(hash_secret(token), None)


class SessionStore(_TokenStore):
    """Session tokens, and the sign-in codes that are exchanged for them."""

    def __init__(self, accounts: AccountRegistry) -> None:
        super().__init__(accounts, SESSION_TTL)
        self._sign_in_codes = _TokenStore(accounts, SIGN_IN_CODE_TTL)

    def issue_sign_in_code(self, account: Account) -> str:
        """Return a code that signs `account` in once."""
        return self._sign_in_codes.issue_token(account)

    def redeem_sign_in_code(self, code: str) -> str | None:
        """Consume `code` and return a new session token, or None if the code is invalid."""
        account = self._sign_in_codes.find_account(code)
        self._sign_in_codes.revoke_token(code)
        return self.issue_token(account) if account else None
