"""What happens to requests, counted and logged: once for each event, and never with a token of a prompt."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvtide.core.coordinator.engine_runs import EngineRuns
from kvtide.core.coordinator.request_state import RequestState
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError
from kvtide_service.coordinator.api.streams import Call
from kvtide_service.coordinator.observe.history import History
from kvtide_service.coordinator.observe.records import USUAL_OUTCOMES, Facts, Record, final_record
from kvtide_service.logs import WAIT_BUCKETS_S, Warnings, fields

log = logging.getLogger(__name__)

TOKEN_BUCKETS = tuple(1 << power for power in range(4, 21))
DENIALS = ("unauthenticated", "permission_denied", "resource_exhausted")
CONTROLS = ("invalidate", "prefetch", "offload", "export", "import", "retain")
OUTCOMES = (
    *("ok", "cancelled", "deadline_exceeded", "invalid_argument", "resource_exhausted"),
    *("unavailable", "internal", "not_found", "already_exists", "aborted"),
)


class RequestLog:
    def __init__(self, runs: EngineRuns, *, every_request: bool) -> None:
        self.registry = CollectorRegistry()
        self.history = History(runs)
        if every_request:
            self.history.readers.append(_log_end)
        self._every_request = every_request
        self._warnings = Warnings(log)

        def counters(name: str, text: str, label: str, values: tuple[str, ...]) -> dict[str, Counter]:
            """Each series exists from the start, or its first increase would be lost to a rate."""
            family = Counter(f"kvtide_{name}", text, [label], registry=self.registry)
            return {value: family.labels(value) for value in values}

        def waits(name: str, text: str) -> Histogram:
            return Histogram(f"kvtide_{name}_seconds", text, buckets=WAIT_BUCKETS_S, registry=self.registry)

        self._controls = counters("control_calls", "Calls that have acted on the cache.", "method", CONTROLS)
        self._controlled = counters("control_bytes", "Bytes that cache calls moved or freed.", "method", CONTROLS[:-1])
        self._outcomes = counters("requests", "Requests that have ended or were refused.", "outcome", OUTCOMES)
        self._denials = counters("denied_calls", "Calls refused for their token or a limit.", "reason", DENIALS)
        self._queue_wait = waits("queue_wait", "From a request's arrival to its first start.")
        self._first_token = waits("time_to_first_token", "From a request's arrival to its first token.")
        self._break_position = Histogram(
            "kvtide_prefix_break_position_tokens",
            "The first token at which a prompt differs from an earlier one that it mostly repeats.",
            buckets=TOKEN_BUCKETS,
            registry=self.registry,
        )

    def started(self, entry: RequestState) -> None:
        self._queue_wait.observe(entry.timing.queued_s)

    def first_token(self, call: Call) -> None:
        call.first_token_s = time.monotonic()
        self._first_token.observe(call.first_token_s - call.arrival_s)

    def prefix_broke(self, entry: RequestState, call: Call | None) -> None:
        """A request that an engine behind a connector has started has no call."""
        found = entry.hit.prefix_break
        assert found
        self._break_position.observe(found.token)
        if self._every_request:
            facts = fields(
                request_id=call.request_id if call else None,
                tenant=entry.scope.tenant,
                session=entry.session,
                prompt_tokens=len(entry.request.tokens),
                parted_at=found.token,
                exact=found.exact,
                lost_tokens=len(found.lost),
            )
            log.info("prefix broke", extra=facts)

    def ended(self, call: Call, end: pb.Summary | KVTideError) -> None:
        """Call it while the call still has its entry."""
        record = final_record(call, end, time.monotonic())
        if not record.is_lease:
            self._outcomes[record.outcome].inc()
        if record.outcome not in USUAL_OUTCOMES:
            self._warnings.warn("request failed", **_logged(record.facts()))
        self.history.add(record)

    def controlled(self, method: str, size_bytes: int = 0) -> None:
        self._controls[method].inc()
        if size_bytes:
            self._controlled[method].inc(size_bytes)

    def denied(self, method: str, tenant: str | None, peer: str, error: KVTideError) -> None:
        self._denials[error.code.name.lower()].inc()
        self._warnings.warn("call denied", method=method, tenant=tenant, peer=peer, cause=str(error))


def _log_end(record: Record, facts: Facts) -> None:
    if record.outcome in USUAL_OUTCOMES:
        log.info("request ended", extra=fields(**_logged(facts)))


def _logged(facts: Facts) -> Facts:
    return {name: value for name, value in facts.items() if name != "state"}
