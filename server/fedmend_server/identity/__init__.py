"""Authentication of callers, and the TLS certificates that authenticate the coordinator."""
