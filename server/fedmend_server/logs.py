"""Structured logging: one line per event, with its name and fields, as text or JSON.

Log an event with `log.info("event.name", extra={"fields": {...}})`.
"""

import json
import logging
from datetime import UTC, datetime


class _EventFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        header = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields = dict(getattr(record, "fields", {}))
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            traceback_field = {"traceback": traceback} if traceback else {}
            return json.dumps(header | fields | traceback_field, default=str)
        # Values are JSON-quoted, so a newline in a caller's text cannot forge a log line.
        pairs = [f"{name}={json.dumps(value, default=str)}" for name, value in fields.items()]
        return "\n".join(filter(None, [" ".join([*header.values(), *pairs]), traceback]))


def configure_logging(*, as_json: bool) -> None:
    """Send the process's log to standard error, as JSON lines if `as_json` and as text if not."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EventFormatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("fedmend", "fedmend_server"):
        logging.getLogger(name).setLevel(logging.INFO)
