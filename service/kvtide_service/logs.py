"""Logs as text or as JSON. Whatever a client wrote goes in `fields`, which both formats quote."""

import json
import logging
import time
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]

WARNINGS_PER_S = 10
# prometheus_client's CONTENT_TYPE_LATEST says 1.0.0, which Go's expfmt takes for an unknown format.
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
WAIT_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


def fields(**values: object) -> dict[str, object]:
    """Return these values as the `extra` argument of a logging call."""
    return {"fields": values}


class Warnings:
    """Logs the warnings that clients cause, up to `WARNINGS_PER_S`. The rest are only counted."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._second = 0
        self._warnings = 0
        self._skipped = 0

    def warn(self, message: str, **facts: object) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._warnings = 0
        self._warnings += 1
        if self._warnings > WARNINGS_PER_S:
            self._skipped += 1
        else:
            self._log.warning(message, extra=fields(**facts, **({"skipped": self._skipped} if self._skipped else {})))
            self._skipped = 0


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logs(log_format: LogFormat) -> None:
    """Send kvtide's messages, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("kvtide", "kvtide_service"):
        logging.getLogger(name).setLevel(logging.INFO)
