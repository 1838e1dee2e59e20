"""Stubs that protos/generate.py writes from the protos."""
