"""The metadata of the Attend call by which the coordinator detects a copy of a site's state."""

RUN_ID_KEY = "fedmend-run-id"
PREVIOUS_RUN_ID_KEY = "fedmend-previous-run-id"
RUN_ID_PATTERN = "[0-9a-f]{32}"
