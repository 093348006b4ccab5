"""The shell around the coordinator's core: it carries messages to and from the ranks, and tokens to the callers."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from functools import partial
from socket import socket

import numpy as np
from grpc import StatusCode

from kvtide.core.coordinator import Coordinator, Ended, Started
from kvtide.core.footprint import Footprint
from kvtide.core.messages import HostReport, Output, RankReport, ToRank
from kvtide.core.queue import Entry
from kvtide.memory.budget import Budget
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for
from kvtide_service.config import Settings
from kvtide_service.coordinator.calls import Call
from kvtide_service.coordinator.validation import Rules
from kvtide_service.coordinator.watchdog import Watchdog
from kvtide_service.link import Link
from kvtide_service.wire import HostHello, RankHello

log = logging.getLogger(__name__)

TICK_S = 0.25

REFUSALS = {
    "too_large": StatusCode.INVALID_ARGUMENT,
    "queue_full": StatusCode.RESOURCE_EXHAUSTED,
    "no_ranks": StatusCode.UNAVAILABLE,
    "no_lease": StatusCode.NOT_FOUND,
}
FAILURES = {
    "cancelled": (StatusCode.CANCELLED, "the request was cancelled"),
    "deadline": (StatusCode.DEADLINE_EXCEEDED, "the request ran out of time"),
    "failed": (StatusCode.INTERNAL, "one rank after another died while running this request. See the service's log."),
}


class Hub:
    def __init__(self, settings: Settings, footprint: Footprint) -> None:
        self.settings, self.incarnation = settings, time.time_ns()
        self.core = Coordinator(footprint, self.incarnation, settings.max_queue)
        self.calls: dict[int, Call] = {}  # by handle
        self.by_id: dict[str, Call] = {}
        self.watchdog = Watchdog(self.core, self.calls)
        self.budgets: dict[str, Budget] = {}
        self.pids: dict[int | str, int] = {}  # by rank or node
        self.state = "starting"
        self._rules: Rules | None = None
        self._links: dict[int, Link] = {}
        self._deciding = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> bool:
        return self.state == "serving" and bool(self.core.ranks)

    @property
    def rules(self) -> Rules:
        if self._rules is None or self.state != "serving":
            raise error_for(StatusCode.UNAVAILABLE, f"the service is {self.state}")
        return self._rules

    def submit(self, call: Call, entry: Entry) -> None:
        if refusal := self.core.submit(entry):
            raise error_for(REFUSALS[refusal.kind], refusal.message)
        self.calls.pop(entry.lease or 0, None)
        call.entry, self.calls[entry.handle] = entry, call
        if call.request_id:
            self.by_id[call.request_id] = call
        self.poke()

    def cancel(self, call: Call, why: KVTideError | None = None) -> None:
        if call.entry and self.calls.pop(call.entry.handle, None):
            self.by_id.pop(call.request_id, None)
            self.core.cancel(call.entry.handle)
            self.poke()
            if why:
                call.finish(why)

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
            self.core.rank_lost(index, time.monotonic(), lambda handle: np.array(self.calls[handle].tokens, np.uint32))
            self.poke()

    async def serve_host(self, node: str, sock: socket) -> None:
        link = await Link.over(sock, partial(self._from_host, node))
        try:
            await link.closed.wait()
        finally:
            link.close()
        self.core.add_host(node, 0)

    def _from_rank(self, index: int, node: str, messages: list[RankHello | Output | RankReport]) -> None:
        now_s = time.monotonic()
        for message in messages:
            if isinstance(message, RankHello):
                self._greet(index, node, message)
            elif isinstance(message, Output):
                self._hand_on(message)
                self.watchdog.moved(now_s)
            else:
                self.core.rank_report(index, message, now_s)
                if message.events:
                    self._tell_callers()
                    self.poke()

    def _greet(self, index: int, node: str, hello: RankHello) -> None:
        rules = Rules(
            self.core.footprint.layout,
            hello.model_key,
            hello.eos_tokens,
            hello.cannot_shift,
            self.settings.prefix_reuse,
        )
        self._rules = self._rules or rules
        if rules != self._rules:
            log.error(
                "rank %d has other weights than the first rank had, and gets no requests. Restart the service.", index
            )
            return
        self.core.add_rank(index, hello.incarnation, node, hello.max_tokens)
        self.pids[index] = hello.pid
        self.poke()

    def _from_host(self, node: str, messages: list[HostHello | HostReport]) -> None:
        for message in messages:
            if isinstance(message, HostHello):
                self.core.add_host(node, message.incarnation)
                self.pids[node] = message.pid
            else:
                self.core.host_report(node, message)

    def _hand_on(self, output: Output) -> None:
        for handle, token in zip(output.handles.repeat(output.counts).tolist(), output.tokens.tolist(), strict=True):
            if call := self.calls.get(handle):
                call.tokens.append(token)
                call.outlet.notify(call)

    def _decide(self) -> None:
        self._deciding, now_s = False, time.monotonic()
        by_rank: dict[int, list[ToRank]] = defaultdict(list)
        for index, message in self.core.decide(now_s):
            by_rank[index].append(message)
        for index in by_rank.keys() & self.core.ranks:
            self._links[index].send(by_rank[index])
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
            if (call := self.calls.get(notice.entry.handle)) is None:
                continue
            if isinstance(notice, Started):
                call.rank = notice.rank
                if notice.entry.lease_s:
                    call.outlet.notify(call)
            else:
                del self.calls[notice.entry.handle]
                self.by_id.pop(call.request_id, None)
                call.finish(_end_of(call, notice))


def cached_of(entry: Entry) -> pb.CachedTokens:
    return pb.CachedTokens(device=entry.device_tokens, host=entry.host_tokens)


def _end_of(call: Call, ended: Ended) -> pb.Summary | KVTideError:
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
