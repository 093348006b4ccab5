"""What happens to the gateway's requests, counted and logged: never with a prompt, a salt or a key."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from kvtide_service.logs import WAIT_BUCKETS_S, Warnings, fields
from kvtide_service.settings.reload import Reloaded

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that has gone before its answer's end
STATUSES = 200, 400, 401, 404, 408, 413, 429, HUNG_UP, 500, 502, 503, 504
MAX_CAUSE_CHARS = 500  # it may quote a name from the body, which can be of any length
WhyNoLease = Literal["service_down", "other_engine"]


@dataclass(slots=True)
class Outcome:
    """The facts of one request, filled in as it goes."""

    request_id: str
    tenant: str = ""
    status: int = HUNG_UP  # for a stream that breaks, that of its error
    cause: str = ""


class Observer:
    def __init__(self, *, every_request: bool) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._every_request = every_request
        self._warnings = Warnings(log)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvtide_gateway_{name}", text, labels, registry=registry)

        def waits(name: str, text: str) -> Histogram:
            return Histogram(f"kvtide_gateway_{name}_seconds", text, buckets=WAIT_BUCKETS_S, registry=registry)

        self._requests = counter("requests", "Inference requests that have ended.", "status")
        self._without_lease = counter("requests_without_lease", "Requests sent to an engine with no lease.", "reason")
        self._untokenized = counter("untokenized_requests", "Requests that were placed without their prompts' tokens.")
        self._engine_failures = counter("engine_failures", "Calls of an engine that failed before their first byte.")
        self._open = Gauge("kvtide_gateway_open_requests", "Inference requests under way.", registry=registry)
        self._lease_wait = waits("lease_wait", "From asking for a lease to having it.")
        self._first_byte = waits("time_to_first_byte", "From a request's arrival to the start of its answer.")
        for status in STATUSES:  # each series exists from the start, or its first increase would be lost to a rate
            self._requests.labels(status)
        for reason in get_args(WhyNoLease):
            self._without_lease.labels(reason)

    def report_files(self, files: Sequence[Reloaded[Any]]) -> None:
        text = "Certificates and keys that have changed, and could not be reloaded."
        gauge = Gauge("kvtide_gateway_file_faults", text, registry=self.registry)
        gauge.set_function(lambda: sum(1 for one in files if one.failure))

    def began(self) -> None:
        self._open.inc()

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
