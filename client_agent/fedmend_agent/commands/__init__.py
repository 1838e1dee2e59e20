"""The `client_agent` commands. Slow imports are lazy, so only a command that needs one pays."""
