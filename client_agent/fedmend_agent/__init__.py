"""The hospital's agent: local data, label review, and the policy on what leaves the site."""

import os

lazy from fedmend_agent.client import SiteClient

__all__ = ["SiteClient"]

# A site's own code may fork, as torch's data loaders do. By default gRPC restarts its threads in
# the child, which can crash it. gRPC reads this when the first channel opens.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
