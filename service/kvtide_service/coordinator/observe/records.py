"""The record of one request or lease. Listing, explaining, the log, the tenants' metrics and spans all read it."""

from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from kvtide.core.coordinator.engine_runs import EngineRun
from kvtide.core.coordinator.hit_stats import TIERS
from kvtide.core.coordinator.request_state import PrefixBreak, RequestState, Timing
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError
from kvtide_service.coordinator.api.streams import Call

OPEN_STATES = ("waiting", "running", "suspended", "paused", "leased")
# How a lease that was granted ends, unless it fails or is cancelled by the operator.
LEASE_OUTCOMES = {StatusCode.CANCELLED: "released", StatusCode.DEADLINE_EXCEEDED: "expired"}
USUAL_OUTCOMES = "ok", "cancelled", "aborted", "released", "expired"  # any other is a failure
DIGITS = 4  # of a number of seconds

Facts = dict[str, Any]  # the fields of a pb.RequestRecord


@dataclass(slots=True)
class Record:
    """It holds no tokens, so that many can be kept. Every request makes one, but `facts` runs only on demand."""

    request_id: str
    tenant: str
    model: str
    is_lease: bool
    arrival_s: float
    until_s: float  # its end, or the moment at which an open request was looked at
    rank: int | None
    generated: int
    first_token_s: float | None
    run: EngineRun | None
    trace: dict[str, str] | None
    state: str = "ended"
    outcome: str = ""
    cause: str = ""
    # The rest are known only of a request that has been queued.
    session: str = ""
    priority: int = 0
    prompt_tokens: int = 0
    max_new_tokens: int = 0
    timing: Timing | None = None
    hit_tokens: tuple[int, int, int, int] = (0, 0, 0, 0)
    missed: dict[str, int] | None = None
    prefix_break: PrefixBreak | None = None

    def facts(self) -> Facts:
        """Return what is known. Times count from the request's arrival."""
        facts: Facts = {
            "request_id": self.request_id,
            "tenant": self.tenant,
            "model": self.model,
            "kind": "lease" if self.is_lease else "request",
            "state": self.state,
            "outcome": self.outcome or None,
            "cause": self.cause or None,
            "session": self.session or None,
            "priority": self.priority,
            "rank": self.rank,
            "prompt_tokens": self.prompt_tokens,
            "max_new_tokens": self.max_new_tokens,
            "generated_tokens": self.generated,
            "elapsed_s": self._since_arrival(self.until_s),
            "first_token_s": self._since_arrival(self.first_token_s),
            "hit_tokens": dict(zip(TIERS, self.hit_tokens, strict=True)),
            "missed_tokens": self.missed or {},
            "waits_s": {},
        }
        if found := self.prefix_break:
            facts["prefix_break"] = {"token": found.token, "lost_tokens": len(found.lost), "exact": found.exact}
        if self.timing:
            self._add_waits(facts, self.timing)
        if self.run:
            self._add_engines_report(facts, self.run)
        facts["cached_tokens"] = sum(facts["hit_tokens"].values())
        return {name: value for name, value in facts.items() if value is not None}

    def _add_waits(self, facts: Facts, timing: Timing) -> None:
        waits_s = timing.waits_s.copy()
        if cause := timing.cause:
            waits_s[cause] = waits_s.get(cause, 0.0) + max(0.0, self.until_s - timing.cause_since_s)
            facts["waits_for"] = None if self.outcome else cause
        facts["waits_s"] = {cause: shown for cause, waited_s in waits_s.items() if (shown := round(waited_s, DIGITS))}
        facts["started_s"] = self._since_arrival(timing.started_s)
        facts["suspensions"] = timing.suspensions

    def _add_engines_report(self, facts: Facts, run: EngineRun) -> None:
        """Replace a lease's estimates. What it had staged from the disk is a host hit to its engine."""
        granted_s = facts["started_s"]
        facts["started_s"] = self._since_arrival(run.started_s)
        if run.started_s is None:
            facts["waits_s"]["engine"] = round(facts["elapsed_s"] - granted_s, DIGITS)
            facts["waits_for"] = None if self.outcome else "engine"
            return
        facts["waits_s"]["engine"] = round(facts["started_s"] - granted_s, DIGITS)
        disk_tokens = min(self.hit_tokens[2], run.host_tokens)
        hit_tokens = run.device_tokens, run.host_tokens - disk_tokens, disk_tokens, run.store_tokens
        facts["hit_tokens"] = dict(zip(TIERS, hit_tokens, strict=True))
        facts["missed_tokens"] = run.missed or {}
        facts["prompt_tokens"] = run.prompt_tokens
        facts["generated_tokens"] = max(self.generated, run.generated)
        if run.generated or not run.finished:
            facts["first_token_s"] = self._since_arrival(run.first_token_s)

    def _since_arrival(self, at_s: float | None) -> float | None:
        """An engine's report of a short request may come after the end of its lease."""
        return None if at_s is None else round(min(at_s, self.until_s) - self.arrival_s, DIGITS)


def state_of(entry: RequestState) -> str:
    if entry.state == "running":
        return "leased" if entry.lease_ttl_s else "running"
    if entry.state == "paused":
        return "paused"
    return "suspended" if entry.started else "waiting"


def open_record(call: Call, entry: RequestState, now_s: float) -> Record:
    record = _record(call, now_s)
    record.state = state_of(entry)
    return record


def final_record(call: Call, end: pb.Summary | KVTideError, now_s: float) -> Record:
    record = _record(call, now_s)
    if not isinstance(end, KVTideError):
        record.outcome = "ok"
    elif call.lease_id and call.rank is not None and end.code in LEASE_OUTCOMES:
        record.outcome = LEASE_OUTCOMES[end.code]
    else:
        record.outcome = end.code.name.lower()
        record.cause = str(end)
    return record


def _record(call: Call, now_s: float) -> Record:
    entry = call.entry
    record = Record(
        call.request_id,
        call.tenant,
        call.model.name if hasattr(call, "model") else "",  # it may have been refused before it was submitted
        call.lease_id != 0,
        call.arrival_s,
        now_s,
        call.rank,
        entry.generated if entry and call.lease_id else len(call.tokens),
        call.first_token_s,
        call.run,
        call.trace,
    )
    if entry:
        request, hit = entry.request, entry.hit
        record.session = entry.session
        record.priority = entry.priority
        record.prompt_tokens = len(request.tokens) + request.discarded - request.generated
        record.max_new_tokens = request.generated + request.left
        record.timing = entry.timing
        record.hit_tokens = hit.device_tokens, hit.host_tokens, hit.disk_tokens, hit.store_tokens
        record.missed = hit.missed
        if hit.missed is None and hit.access and entry.started:  # its prefill has not ended
            record.missed = hit.misses(record.prompt_tokens)
        record.prefix_break = hit.prefix_break
    return record
