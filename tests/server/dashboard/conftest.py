import ssl
from contextlib import ExitStack

import httpx
import pytest


@pytest.fixture
def dashboard_harness(make_harness):
    """A running coordinator with its dashboard enabled."""
    return make_harness(dashboard="127.0.0.1:0").start()


@pytest.fixture
def make_client(dashboard_harness):
    """Return a factory of HTTP clients that trust only the coordinator's certificate authority.

    A client has no session cookie. It sends `credential` as a bearer token, if one is given.
    """
    origin = httpx.URL(dashboard_harness.operator.dashboard().urls[0]).join("/")
    ssl_context = ssl.create_default_context(cafile=dashboard_harness.state_dir / "ca.pem")
    with ExitStack() as stack:

        def create_client(credential=None):
            headers = {"Authorization": f"Bearer {credential}"} if credential else {}
            settings = {"verify": ssl_context, "trust_env": False, "timeout": 120}
            return stack.enter_context(httpx.Client(base_url=origin, headers=headers, **settings))

        yield create_client


@pytest.fixture
def viewer_client(dashboard_harness, make_client):
    """An HTTP client that authenticates as a viewer."""
    return make_client(dashboard_harness.operator.add_user("viewer", "viewer").credential)
