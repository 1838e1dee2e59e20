"""The `demo`, `simulate` and `predict` commands. Slow imports are lazy, to start quickly."""
