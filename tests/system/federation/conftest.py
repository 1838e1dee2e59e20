from tests.support.federation import federation  # noqa: F401
from tests.support.hospital import anyio_backend  # noqa: F401
