"""The gateway's metrics, logs and spans. None of them contains a prompt, a salt or a key."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from kvtide_service.gateway.errors import ApiError, as_api_error
from kvtide_service.logs import WAIT_BUCKETS_S, Warnings, fields
from kvtide_service.settings.reload import Reloaded
from kvtide_service.tracing import TraceContext, trace_context, tracing_from_environment

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that has gone before its answer's end
STATUSES = 200, 400, 401, 404, 408, 410, 413, 429, HUNG_UP, 500, 502, 503, 504
MAX_CAUSE_CHARS = 500  # it may quote a name from the body, which can be of any length
WhyNoLease = Literal["service_down", "other_engine"]


@dataclass(slots=True)
class Outcome:
    """The facts of one request, filled in as it goes."""

    request_id: str
    trace: TraceContext  # of the gateway's span, or of the client's if the gateway exports none
    span: "Span | None" = None
    tenant: str = ""
    status: int = HUNG_UP  # for a stream that breaks, that of its error
    cause: str = ""
    last_chunk: bytes = b""  # of a stream, for the error event that may follow it

    def fail(self, cause: Exception) -> ApiError:
        """Record that the request has failed, and return the error for its client."""
        error = as_api_error(cause, self.request_id)
        self.status = error.status
        self.cause = str(error)
        return error


class Observer:
    def __init__(self, *, every_request: bool) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._every_request = every_request
        self._warnings = Warnings(log)
        self._tracing = tracing_from_environment("kvtide-gateway")

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvtide_gateway_{name}", text, labels, registry=registry)

        def waits(name: str, text: str) -> Histogram:
            return Histogram(f"kvtide_gateway_{name}_seconds", text, buckets=WAIT_BUCKETS_S, registry=registry)

        self._requests = counter(
            "requests", "Finished requests, by HTTP status. 499 means that the client disconnected.", "status"
        )
        self._without_lease = counter(
            "requests_without_lease",
            "Requests sent to an engine without a lease: the coordinator was down, or offered no suitable engine.",
            "reason",
        )
        self._untokenized = counter(
            "untokenized_requests", "Requests routed without their prompt, which could not be tokenized."
        )
        self._engine_failures = counter(
            "engine_failures", "Calls to an engine that failed before the first byte of the answer."
        )
        self._open = Gauge("kvtide_gateway_open_requests", "Inference requests in progress.", registry=registry)
        self._lease_wait = waits("lease_wait", "Time that requests waited for admission.")
        self._first_byte = waits("time_to_first_byte", "Time from a request's arrival to the first byte of its answer.")
        for status in STATUSES:  # each series exists from the start, or its first increase would be lost to a rate
            self._requests.labels(status)
        for reason in get_args(WhyNoLease):
            self._without_lease.labels(reason)

    def report_files(self, files: Sequence[Reloaded[Any]]) -> None:
        text = "Certificates and keys that have changed, and could not be reloaded."
        gauge = Gauge("kvtide_gateway_file_faults", text, registry=self.registry)
        gauge.set_function(lambda: sum(1 for one in files if one.failure))

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def began(self, path: str, request_id: str, headers: Mapping[str, str]) -> Outcome:
        self._open.inc()
        if not self._tracing:
            return Outcome(request_id, trace_context(headers))
        span = self._tracing.start(f"POST {path}", trace_context(headers))
        return Outcome(request_id, self._tracing.context_of(span), span)

    def admitted(self, waited_s: float) -> None:
        self._lease_wait.observe(waited_s)

    def without_lease(self, reason: WhyNoLease) -> None:
        self._without_lease.labels(reason).inc()

    def untokenized(self) -> None:
        self._untokenized.inc()

    def engine_failed(self, request_id: str, address: str, cause: str) -> None:
        self._engine_failures.inc()
        self._warnings.warn("engine failed", request_id=request_id, engine=address, cause=cause)

    def first_byte(self, waited_s: float) -> None:
        self._first_byte.observe(waited_s)

    def ended(self, outcome: Outcome, elapsed_s: float) -> None:
        self._open.dec()
        self._requests.labels(outcome.status).inc()
        if self._tracing and (span := outcome.span):
            span.set_attribute("kvtide.request_id", outcome.request_id)
            span.set_attribute("kvtide.tenant", outcome.tenant)
            span.set_attribute("http.response.status_code", outcome.status)
            if outcome.status >= 500:
                self._tracing.set_error(span, outcome.cause[:MAX_CAUSE_CHARS])
            span.end()
        usual = outcome.status in (200, HUNG_UP)
        if usual and not self._every_request:
            return
        facts = {
            "request_id": outcome.request_id,
            "tenant": outcome.tenant,
            "status": outcome.status,
            "elapsed_s": round(elapsed_s, 4),
        }
        if usual:
            log.info("request ended", extra=fields(**facts))
        else:
            self._warnings.warn("request failed", **facts, cause=outcome.cause[:MAX_CAUSE_CHARS])
