"""Runs scenarios in memory, on the same engine and site computations as the service."""
