"""Read-only pages, reports and Prometheus metrics, under the coordinator's TLS and roles."""

from fedmend_server.dashboard.server import Dashboard, get_default_address

__all__ = ["Dashboard", "get_default_address"]
