from tests.support.hospital import anyio_backend, hospital  # noqa: F401
