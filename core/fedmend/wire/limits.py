"""Size limits that both ends of a connection enforce."""

CHUNK_BYTES = 1 << 20
"""The maximum array payload of one frame."""
MAX_MESSAGE_BYTES = 4 << 20
MAX_WINDOW_BYTES = 32 << 20
"""The most unacknowledged bytes on one stream. It allows 330 MB/s at a round trip of 100 ms."""
MAX_TRANSFER_BYTES = 4 << 30
"""The maximum total size of the arrays of one task or one reply."""
MAX_ARRAYS = 10_000
MAX_AXES = 8
MAX_PROBE_BYTES = 2 << 20
"""The maximum response of one `MeasureLink` call."""
