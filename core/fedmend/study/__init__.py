"""The data types of a study: specification, tasks, ledger and metrics."""
