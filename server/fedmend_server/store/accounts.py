"""Persistence of accounts."""

from dataclasses import asdict

from sqlalchemy import Connection, delete, insert, select

from fedmend_server.domain.accounts import Account, Role
from fedmend_server.store.schema import accounts


def load_accounts(connection: Connection) -> list[Account]:
    """Return all stored accounts."""
    rows = connection.execute(select(accounts)).mappings()
    return [Account(**{**row, "role": Role(row["role"])}) for row in rows]


def save_account(connection: Connection, account: Account) -> None:
    """Insert `account`, replacing any account of the same name."""
    connection.execute(delete(accounts).where(accounts.c.name == account.name))
    connection.execute(insert(accounts), asdict(account))
