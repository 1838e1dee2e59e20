"""Corrected labels, stored as an overlay on source files that are never modified."""
