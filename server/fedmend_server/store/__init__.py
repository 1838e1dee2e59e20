"""Persistent state: the database, and the array files that its rows reference."""
