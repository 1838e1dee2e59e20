from tests.support.hospital import agent_harness, anyio_backend  # noqa: F401
