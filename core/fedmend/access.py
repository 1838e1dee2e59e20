"""The access file with which a user connects to a coordinator."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from fedmend.errors import InvalidError, NotFoundError
from fedmend.files import write_atomically

ACCESS_FILE = "operator.json"
"""The name of the local operator's access file in the coordinator's state directory."""
DEFAULT_STATE_DIR = Path("~/.fedmend")
DEFAULT_LISTEN = "127.0.0.1:7700"
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Access:
    """A coordinator's addresses, its CA certificates as PEM, and one user's credential."""

    addresses: tuple[str, ...]
    authorities: str
    credential: str = field(repr=False)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the access file at `path`, which may also be a coordinator's state directory."""
        path = path.expanduser()
        path = path if path.is_file() else path / ACCESS_FILE
        try:
            with path.open("rb") as file:
                values = json.loads(file.read(_MAX_BYTES))
        except FileNotFoundError:
            raise NotFoundError(
                f"no access file at {path.parent}; start `fedmend serve`, or name your access file "
                "or the coordinator's state directory with --access or FEDMEND_ACCESS"
            ) from None
        except ValueError, RecursionError:
            values = None
        match values:
            case {"addresses": [_, *_] as addresses, "credential": str(credential)}:
                if credential.isascii() and credential.isprintable():
                    authorities = str(values.get("authorities", ""))
                    return cls(tuple(map(str, addresses)), authorities, credential)
        raise InvalidError(f"{path} is not an access file; `fedmend user add` makes one")

    def save(self, path: Path) -> None:
        """Write the access file to `path`, readable only by its owner."""
        with write_atomically(path) as file:
            file.write(json.dumps(asdict(self), indent=2).encode())
