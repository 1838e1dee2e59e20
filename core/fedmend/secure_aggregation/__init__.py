"""Secure aggregation after Bonawitz et al. 2017, with no transport or storage.

`coordinator` and `participant` are the two sides, and `messages` is what passes between them.
docs/secure-aggregation.md has the protocol, its security argument and its limits.
"""
