"""A request's spans. They are made from its record once it has ended, so tracing delays none of its tokens."""

import time
from typing import Any

from kvtide_service.coordinator.observe.records import USUAL_OUTCOMES, Facts, Record
from kvtide_service.tracing import Tracing


def export_spans(tracing: Tracing, record: Record, facts: Facts) -> None:
    arrival_ns = time.time_ns() - int(1e9 * (time.monotonic() - record.arrival_s))

    def at_ns(name: str) -> int:
        """A phase that was not reached begins at the request's end."""
        since_arrival_s: float = facts[name if name in facts else "elapsed_s"]
        return arrival_ns + int(1e9 * since_arrival_s)

    span = tracing.start(f"kvtide.{facts['kind']}", record.trace or {}, arrival_ns)
    if span.is_recording():
        span.set_attributes(_flattened("kvtide", facts))
        if record.outcome not in USUAL_OUTCOMES:
            tracing.set_error(span, record.cause or record.outcome)
        if record.timing:
            tracing.add_child(span, "kvtide.wait", arrival_ns, at_ns("started_s"))
        if "first_token_s" in facts:
            tracing.add_child(span, "kvtide.prefill", at_ns("started_s"), at_ns("first_token_s"))
            tracing.add_child(span, "kvtide.decode", at_ns("first_token_s"), at_ns("elapsed_s"))
    span.end(at_ns("elapsed_s"))


def _flattened(prefix: str, facts: Facts) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, value in facts.items():
        key = f"{prefix}.{name}"
        attributes |= _flattened(key, value) if isinstance(value, dict) else {key: value}
    return attributes
