"""Immutable domain values and the pure rules that change them. No I/O."""
