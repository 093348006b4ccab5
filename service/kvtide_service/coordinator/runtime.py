"""The shell around the coordinator's core: it carries messages to and from the ranks, and tokens to the callers."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from socket import socket

import numpy as np
from grpc import StatusCode

from kvtide.core.coordinator.cache_ops import Target
from kvtide.core.coordinator.coordinator import Coordinator, Ended, Started
from kvtide.core.coordinator.epochs import Epochs
from kvtide.core.coordinator.queue import RequestState
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, ToNode
from kvtide.core.protocol.rank import Output, RankReport, ToRank
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for
from kvtide_service.coordinator.api.streams import Call, OpenCalls
from kvtide_service.coordinator.api.validation import Rules, short_identity
from kvtide_service.coordinator.cluster.budget import NodeBudget
from kvtide_service.coordinator.observe.kv_events import Events
from kvtide_service.coordinator.observe.request_log import RequestLog
from kvtide_service.coordinator.observe.watchdog import Watchdog
from kvtide_service.net.stream import Link
from kvtide_service.net.wire import HostHello, RankHello
from kvtide_service.settings.config import Settings

log = logging.getLogger(__name__)

TICK_S = 0.25
NO_HOST = HostHello(0, 0, "", NO_KEY_STATE, None)

REFUSALS = {
    "too_large": StatusCode.INVALID_ARGUMENT,
    "queue_full": StatusCode.RESOURCE_EXHAUSTED,
    "no_ranks": StatusCode.UNAVAILABLE,
    "beyond_lease": StatusCode.INVALID_ARGUMENT,
    "no_lease": StatusCode.NOT_FOUND,
    "kv_lost": StatusCode.INTERNAL,
}
FAILURES = {
    "cancelled": (StatusCode.CANCELLED, "the request was cancelled"),
    "deadline": (StatusCode.DEADLINE_EXCEEDED, "the request ran out of time"),
}


class Runtime:
    def __init__(self, settings: Settings, footprint: Footprint, weights: Mapping[str, float]) -> None:
        self.settings, self.incarnation = settings, time.time_ns()
        self.model = settings.model  # its name
        self.calls = OpenCalls(int(settings.max_request_memory))
        self.request_log = RequestLog(every_request=settings.log_requests)
        self._make_core(footprint, weights)
        self.budgets: dict[str, NodeBudget] = {}
        self.pids: dict[int | str, int] = {}  # by rank or node
        self.host_size = settings.host_size and int(settings.host_size)  # until the operator sets another
        self.drains: dict[str, float] = {}  # the nodes that are to have no ranks, and by when
        self.expected_ranks = 0  # a lost node's still count
        self.faults: dict[tuple[str, str], str] = {}  # the cause, by the kind of part that has failed and its name
        self.state = "starting"
        self._rules: Rules | None = None
        self._links: dict[Target, Link] = {}
        self._deciding = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> bool:
        return self.state == "serving" and bool(self.watchdog.ranks_up(time.monotonic()))

    @property
    def rules(self) -> Rules:
        self.check_serving()
        if self._rules is None:
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        return self._rules

    def check_serving(self) -> None:
        if self.state != "serving":
            raise error_for(StatusCode.UNAVAILABLE, f"the service is {self.state}")

    def address_of(self, rank: int) -> tuple[str, int]:
        """Where a frontend calls it, and its DP rank there. A hosted rank is called through us."""
        return "", 0

    def weights_of(self, rank: int) -> str:
        model = self.core.ranks[rank].model
        return self._rules.weights_identity if self._rules and not model else short_identity(model or b"")

    def begin(self) -> None:
        """The host tiers are there, so it is known what their cache is worth."""
        if self.core.begin():
            log.info("the cache from before this coordinator's start is kept")
        elif any(node.key_state.version for node in self.core.nodes.values()):
            log.warning("the cache starts cold: a host tier is missing that may know of a later invalidation")
        self.poke()

    def drain(self, node: str, *, undo: bool) -> None:
        if undo:
            self.drains.pop(node, None)
        else:
            self.drains.setdefault(node, time.monotonic() + self.settings.drain_s)
        if view := self.core.nodes.get(node):
            view.draining = not undo
        self.poke()

    def submit(self, call: Call, entry: RequestState) -> None:
        self.calls.check_room(call.tenant, self.core.shares[call.tenant], entry.request)
        if refusal := self.core.submit(entry):
            raise error_for(REFUSALS[refusal.kind], refusal.message)
        if entry.lease:
            self.calls.remove(entry.lease)
        self.calls.add(call, entry)
        self.poke()

    def cancel(self, call: Call, why: KVTideError | None = None) -> None:
        if call.entry:
            self.core.cancel(call.entry.handle)
            self.finish(call, why or error_for(*FAILURES["cancelled"]))
            self.poke()

    def turn_away(self, calls: Iterable[Call], why: str) -> None:
        """End these calls' streams, in a way that tells our clients to send the requests again."""
        error = error_for(StatusCode.UNAVAILABLE, why)
        for call in list(calls):
            call.outlet.broken = error
            self.cancel(call, error)

    def finish(self, call: Call, end: pb.Summary | KVTideError) -> None:
        if call.entry:
            if self.events:
                self.events.ended(call.entry.handle)
            self.calls.remove(call.entry.handle)
        call.end = end
        call.outlet.notify(call)
        if not call.lease_id:
            self.request_log.ended(call, end)

    def poke(self) -> None:
        """Have the core decide, once all that is ready to run has run."""
        if not self._deciding:
            self._deciding = True
            asyncio.get_running_loop().call_soon(self._decide)

    async def all_connected(self, ranks: int) -> None:
        """Wait until this many ranks have reported, each with the grant that its host tier gives."""
        views = self.core.ranks.values()
        while len(views) < ranks or not all(
            rank.state.device.total
            and rank.node.state.counters is not None
            and not rank.node.state.awaiting_ranks
            and rank.state.grant_bytes == rank.node.state.grant_bytes
            for rank in views
        ):
            await asyncio.sleep(0.01)

    async def serve_rank(self, index: int, node: str, sock: socket) -> None:
        link = await Link.over(sock, partial(self._from_rank, index, node))
        self._links[index] = link
        try:
            await link.closed.wait()
        finally:
            link.close()
            del self._links[index]
            if index in self.core.ranks:
                self.core.rank_lost(index, time.monotonic(), self._generated)
                if self.events:
                    self.events.rank_changed(index)
                self.poke()

    async def serve_host(self, node: str, sock: socket) -> None:
        link = await Link.over(sock, partial(self._from_host, node))
        self._links[node] = link
        self.budgets[node].tell(link)
        try:
            await link.closed.wait()
        finally:
            link.close()
            del self._links[node]
            self._host_changed(node, NO_HOST)

    def forget_node(self, node: str) -> None:
        self.budgets.pop(node, None)
        self.core.nodes.pop(node, None)
        self.pids.pop(node, None)

    def _make_core(self, footprint: Footprint, weights: Mapping[str, float], epochs: Epochs | None = None) -> None:
        settings = self.settings
        self.core = Coordinator(footprint, self.incarnation, settings.max_queue, settings.eviction, weights, epochs)
        self.watchdog = Watchdog(self.core, self.calls.by_handle)
        self.events = Events(self.core) if settings.keeps_events else None

    def _send(self, target: Target, messages: list[ToRank | ToNode]) -> None:
        if target in self._links and (isinstance(target, str) or target in self.core.ranks):
            self._links[target].send(messages)

    def _generated(self, handle: int) -> Tokens:
        return np.array(self.calls.by_handle[handle].tokens, np.uint32)

    def _from_rank(self, index: int, node: str, messages: list[RankHello | Output | RankReport]) -> None:
        now_s = time.monotonic()
        self.watchdog.heard(index, now_s)
        for message in messages:
            if isinstance(message, RankHello):
                self._greet(index, node, message)
            elif isinstance(message, Output):
                self._hand_on(message)
                self.watchdog.moved(now_s)
                if self.events:
                    self.events.generated(message)
            else:
                self.core.rank_report(index, message, now_s)
                if message.events:
                    self._tell_callers()
                    self.poke()
                if self.events and index in self.core.ranks:
                    self.events.changed((index, "GPU"), message.changes)

    def _greet(self, index: int, node: str, hello: RankHello) -> None:
        rules = Rules(
            self.core.footprint.layout,
            hello.model_key,
            hello.eos_tokens,
            hello.cannot_shift,
            self.settings.prefix_reuse,
            self.core.epochs,
        )
        self._rules = self._rules or rules
        if rules != self._rules:
            log.error(
                "rank %d has other weights than the first rank had, and gets no requests. Restart the service.", index
            )
            return
        self.core.add_rank(index, hello.incarnation, node, hello.max_tokens)
        self.pids[index] = hello.pid
        if self.events:
            self.events.rank_changed(index)
        self.poke()

    def _from_host(self, node: str, messages: list[HostHello | HostReport]) -> None:
        for message in messages:
            if isinstance(message, HostHello):
                self._host_changed(node, message)
                continue
            self.core.host_report(node, message)
            if message.outcomes:
                self.poke()
            if self.events:
                self.events.changed((node, "CPU"), message.changes)
                self.events.changed((node, "STORAGE"), message.disk_changes)

    def _host_changed(self, node: str, hello: HostHello) -> None:
        self.core.add_host(node, hello.incarnation, hello.holder, hello.key_state, hello.for_peers)
        self.pids[node] = hello.pid
        if self.events:
            self.events.host_changed(node)
        self.poke()

    def _hand_on(self, output: Output) -> None:
        calls = self.calls.by_handle
        for handle, token in zip(output.handles.repeat(output.counts).tolist(), output.tokens.tolist(), strict=True):
            if call := calls.get(handle):
                if not call.tokens:
                    self.request_log.first_token(call)
                call.tokens.append(token)
                call.outlet.notify(call)

    def _decide(self) -> None:
        self._deciding, now_s = False, time.monotonic()
        by_target: dict[Target, list[ToRank | ToNode]] = defaultdict(list)
        for target, message in self.core.decide(now_s):
            by_target[target].append(message)
        for target, messages in by_target.items():
            self._send(target, messages)
        self._tell_callers()
        self.watchdog.check(now_s)
        due_s = min(self.core.next_deadline_s(), now_s + TICK_S) if self.core.entries else math.inf
        if due_s < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(due_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.poke()

    def _tell_callers(self) -> None:
        notices, self.core.notices = self.core.notices, []
        for notice in notices:
            if (call := self.calls.by_handle.get(notice.entry.handle)) is None:
                continue
            if isinstance(notice, Started):
                if self.events and not call.lease_id:
                    self.events.started(notice.entry.scope, notice.entry.request)
                if call.lease_id:
                    call.outlet.notify(call)
                elif call.rank is None:
                    self.request_log.started(notice.entry)
                call.rank = notice.rank
            else:
                self.finish(call, _end_of(call, notice))


def cached_of(entry: RequestState) -> pb.CachedTokens:
    return pb.CachedTokens(device=entry.device_tokens, host=entry.host_tokens, disk=entry.disk_tokens)


def _end_of(call: Call, ended: Ended) -> pb.Summary | KVTideError:
    if ended.cause:
        return error_for(StatusCode.UNAVAILABLE if ended.reason == "no_rank" else StatusCode.INTERNAL, ended.cause)
    if ended.reason in FAILURES:
        return error_for(*FAILURES[ended.reason])
    entry = ended.entry
    return pb.Summary(
        request_id=call.request_id,
        finish_reason=pb.FINISH_REASON_STOP if ended.reason == "stop" else pb.FINISH_REASON_LENGTH,
        rank=call.rank,
        cached=cached_of(entry),
        suspensions=entry.suspensions,
        queued_s=entry.queued_s,
        suspended_s=entry.suspended_s,
    )
