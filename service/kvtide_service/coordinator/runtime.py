"""Runs the coordinator's state machine: it carries messages to and from the ranks, and tokens to the callers."""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from socket import socket
from textwrap import shorten
from typing import Any

import numpy as np
from grpc import StatusCode

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.outputs import CacheTask, Ended, LogLine, Message, Notice, PrefixBroke, Started, Target
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.connector import Relayed
from kvtide.core.protocol.host import HostReport
from kvtide.core.protocol.rank import Output, RankReport
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.streams import Call, OpenCalls
from kvtide_service.coordinator.api.validation import Rules
from kvtide_service.coordinator.cluster.budget import NodeBudget
from kvtide_service.coordinator.cluster.overrides import Overrides
from kvtide_service.coordinator.observe.kv_events import Events
from kvtide_service.coordinator.observe.request_log import RequestLog
from kvtide_service.coordinator.observe.watchdog import Watchdog
from kvtide_service.limits import RESERVED_LOGPROB_TOKENS
from kvtide_service.net.stream import Link
from kvtide_service.net.wire import HostHello, RankHello
from kvtide_service.settings.config import Settings
from kvtide_service.settings.reload import Reloaded
from kvtide_service.settings.sizing import Model
from kvtide_service.tokenizer_digest import absolute_model, tokenizer_digest

log = logging.getLogger(__name__)

ANSWER_S = 10.0  # for how long a cache operation waits for the ranks and the host tiers
TIMER_STEP_S = 0.001  # uvloop's resolution. A timer that fired early would only be set again
MAX_LIST_CHARS = 600  # of names in an error, which gRPC sends in a header
NO_PROGRESS = "it has work, and makes no progress"
NO_LOGPROBS = "the engine gave fewer logprobs than the request asks for"
LOGPROBS_NOT_READ = "the stream is read too slowly, and --max-request-memory has no room for its unsent logprobs"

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
    def __init__(self, settings: Settings, weights: Mapping[str, float]) -> None:
        self.settings = settings
        self.incarnation = time.time_ns()
        secret = b"" if settings.hosts_engine else secrets.token_bytes(32)
        options = settings.max_queue, settings.eviction, weights, settings.policy, secret, settings.keeps_events
        config = CoordinatorConfig(
            *options, expert_parallel=settings.expert_parallel, order=settings.order, max_wait_s=settings.max_wait
        )
        if settings.store:
            config = config._replace(store_sync_s=settings.store_sync_s)
        self.core = Coordinator(config._replace(tenants_change=bool(settings.tokens_file)), self.incarnation)
        self.calls = OpenCalls(int(settings.max_request_memory))
        self.request_log = RequestLog(self.core.registry.runs, every_request=settings.log_requests)
        self.exports_spans = False
        self.watchdog = Watchdog(self.core, self.calls.by_handle)
        self.events = Events(self.core) if settings.keeps_events else None
        self.budgets: dict[str, NodeBudget] = {}
        self.overrides = Overrides(settings)
        self.drains = self.overrides.drains
        self.files: list[Reloaded[Any]] = []  # that are reloaded when they change
        self.expected_ranks = 0  # that the service has started. A lost node's still count
        self.faults: dict[tuple[str, str], str] = {}  # the cause, by the kind of part that has failed and its name
        self.state = "starting"
        self.model_path = absolute_model(settings.model) if settings.hosts_engine else ""
        self.first_rank: RankHello | None = None  # of the hosted ones
        self.error: Exception | None = None  # of the state machine, after which the service must exit
        self._links: dict[Target, Link] = {}
        self._waiters: dict[CacheTask, asyncio.Event] = {}
        self._poll_is_due = False
        self._timer: asyncio.Handle | None = None
        self._wake_at_s = math.inf  # when that is due

    @property
    def ready(self) -> bool:
        uses_cache = any(node.state.cache_only_engines for node in self.core.cluster.nodes.values())
        return self.state == "serving" and (uses_cache or bool(self.watchdog.ranks_up(time.monotonic())))

    @property
    def default_model(self) -> ServedModel | None:
        """The model of a call that names none: the only one, not counting those whose engines have gone."""
        models = self.core.models
        if len(models) > 1:
            models = [model for model in models if model.versions]
        return models[0] if len(models) == 1 else None

    def model_named(self, name: str = "") -> ServedModel:
        """Return the model that a call means. A hosted one also goes by its absolute path."""
        models = self.core.models
        if model := self.default_model if name in ("", self.model_path) else self.core.model_named(name):
            return model
        if not models:
            raise error_for(StatusCode.UNAVAILABLE, "the service is waiting for its first engine")
        names = shorten(", ".join(sorted(repr(model.name) for model in models)), MAX_LIST_CHARS)
        if name:
            raise error_for(StatusCode.NOT_FOUND, f"no model is served as {name[:256]!r}. The service has {names}.")
        if not any(model.versions for model in models):
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        raise invalid(f"the service has several models, so the call must set `model` to one of {names}.")

    def rules(self, name: str = "") -> Rules:
        """Return the rules of the model that a call names."""
        if self.core.models:  # or the lack of an engine says more
            self.check_serving()
        if self.settings.hosts_engine and not self.first_rank:
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        return self.rules_of(self.model_named(name))

    def rules_of(self, model: ServedModel) -> Rules:
        return Rules(self.core, model, self.first_rank, self.settings.prefix_reuse or not self.first_rank)

    def current_faults(self) -> list[pb.Fault]:
        """Return what has been noted in `faults`, and what the reports of the ranks and the host tiers show."""
        causes = dict(self.faults)
        for one in self.files:
            if one.failure:
                causes["file", one.name] = f"what was read before stays in force: {one.failure}"
        ranks = self.core.cluster.ranks
        for index in ranks.keys() - set(self.watchdog.ranks_up(time.monotonic())):
            causes.setdefault(("rank", str(index)), ranks[index].state.unavailable or NO_PROGRESS)
        for name, node in self.core.cluster.nodes.items():
            if node.state.disk_failure:
                causes["disk", name] = node.state.disk_failure
            if node.state.store and node.state.store.failure:
                causes["store", name] = node.state.store.failure
        if self.core.store and self.core.store.epochs.failure:
            causes["store", "epochs"] = self.core.store.epochs.failure
        faults = [(part, name, cause) for (part, name), cause in causes.items()]
        for (name, _), (hello, _, cause) in self.core.registry.refused.items():
            engine = f"process {hello.pid} of {hello.served.name[:256]!r}, at {hello.address[:256]!r},"
            faults.append(("engine", name, f"{engine} is not taken as a rank: {cause}"))
        faults += [
            ("engine", name, why) for name, node in self.core.cluster.nodes.items() for why in node.state.refused
        ]
        return [pb.Fault(part=part, name=name, cause=cause) for part, name, cause in sorted(faults)]

    def check_serving(self) -> None:
        if self.state != "serving":
            raise error_for(StatusCode.UNAVAILABLE, f"the service is {self.state}")

    def check_hosted(self) -> None:
        if not self.settings.hosts_engine:
            message = "this call needs a hosted engine, and the service runs with --engine none."
            raise error_for(StatusCode.FAILED_PRECONDITION, f"{message} Use Admit, and call the engine.")

    def serve(self, model: Model) -> None:
        """Take the model of hosted ranks. Engines behind connectors bring their own."""
        served = self.core.serve(self.settings.model, Footprint(model.layout, self.settings.draft_tokens))
        served.tokenizer = tokenizer_digest(served.name)

    def begin(self) -> None:
        """Call it once the host tiers are there, which say whether their cache can be trusted."""
        warm = self.core.begin()
        if self.core.store and self.core.store.epochs.is_shared:
            log.info("the service shares the epochs of %s", self.settings.store)
        elif warm:
            log.info("the cache from before this coordinator's start is kept")
        elif any(node.key_state.version for node in self.core.cluster.nodes.values()):
            log.warning("the cache starts cold: a host tier or store is missing that may know of an invalidation")
        self.poll_soon()

    def drain(self, node: str, *, undo: bool) -> None:
        if undo:
            self.drains.pop(node, None)
        else:
            self.overrides.drain(node)
        self.core.drain(node, draining=not undo)
        self.poll_soon()

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Follow a new list of the tenants. The requests and leases of one that is no longer on it end."""
        for call in [call for call in self.calls.by_handle.values() if call.tenant not in weights]:
            self.cancel(call)
        self.core.set_weights(weights, time.monotonic())
        self.poll_soon()

    def submit(self, call: Call, entry: RequestState, model: ServedModel) -> None:
        call.model = model
        self.calls.check_room(call.tenant, self.core.shares[call.tenant], entry.request)
        if refusal := model.submit(entry):
            raise error_for(REFUSALS[refusal.kind], refusal.message)
        if entry.lease:
            self.finish(self.calls.by_handle[entry.lease], error_for(*FAILURES["cancelled"]))
        self.calls.add(call, entry)
        self.poll_soon()

    def cancel(self, call: Call, why: KVTideError | None = None) -> None:
        if call.entry:
            call.model.cancel(call.entry.handle)
            self.finish(call, why or error_for(*FAILURES["cancelled"]))
            self.poll_soon()
        if self.calls.drop_unsent(call):  # its answer is cut short now, even if it had ended
            call.end = why or error_for(*FAILURES["cancelled"])

    def end_session(self, tenant: str, session: str) -> None:
        for model in self.core.models:
            model.end_session(tenant, session)
        self.poll_soon()

    def abort_for_retry(self, calls: Iterable[Call], why: str) -> None:
        """End these calls' streams, in a way that tells our clients to send the requests again."""
        error = error_for(StatusCode.UNAVAILABLE, why)
        for call in list(calls):
            call.stream.broken = call.stream.broken or error
            self.cancel(call, call.stream.broken)

    def finish(self, call: Call, end: pb.Summary | KVTideError) -> None:
        self.request_log.ended(call, end)
        if call.entry:
            if self.events:
                self.events.ended(call.entry.handle)
            self.calls.remove(call.entry.handle)
        call.end = end
        call.stream.notify(call)

    async def wait_for(self, task: CacheTask, method: str = "") -> None:
        """Wait for the answers to a cache operation, and count it under this method."""
        self.poll_soon()
        try:
            if task.waiting:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._waiters.setdefault(task, asyncio.Event()).wait(), ANSWER_S)
        finally:  # the operation goes on even if the caller has hung up
            self._waiters.pop(task, None)
            if method:
                self.request_log.controlled(method, task.device_bytes + task.host_bytes + task.disk_bytes)

    def poll_soon(self) -> None:
        """Poll the state machine once all that is ready to run has run."""
        if not self._poll_is_due:
            self._poll_is_due = True
            asyncio.get_running_loop().call_soon(self._poll_or_fail)

    async def all_connected(self, ranks: int) -> None:
        """Wait for every host tier, and until this many hosted ranks have reported the grants that they were given."""
        nodes, views = self.core.cluster.nodes, self.core.cluster.ranks.values()

        def has_grant(rank: RankView) -> bool:
            host = rank.node.state
            reported = rank.state.device.total and host.counters is not None and not host.awaiting_ranks
            return bool(reported) and rank.state.grant_bytes == host.grant_bytes

        while not all(name in nodes and nodes[name].incarnation for name in self.budgets) or (
            ranks and sum(map(has_grant, views)) < ranks
        ):
            await asyncio.sleep(0.01)
        while self.core.store and not self.core.store.is_listed:
            await asyncio.sleep(0.01)

    async def serve_rank(self, index: int, node: str, sock: socket) -> None:
        link = self._links[index] = await Link.over(sock, partial(self._from_rank, index, node))
        try:
            await link.closed.wait()
        finally:
            link.close()
            del self._links[index]
            if index in self.core.cluster.ranks:
                self.core.rank_lost(index, time.monotonic(), self._generated)
                self.poll_soon()

    async def serve_host(self, node: str, sock: socket) -> None:
        link = self._links[node] = await Link.over(sock, partial(self._from_host, node))
        self.budgets[node].tell(link)
        try:
            await link.closed.wait()
        finally:
            link.close()
            del self._links[node]
            self.core.add_host(node, 0)
            self.poll_soon()

    def forget_node(self, node: str) -> None:
        self.budgets.pop(node, None)
        self.core.remove_node(node, time.monotonic())
        self.poll_soon()

    def _generated(self, handle: int) -> Tokens:
        return np.array(self.calls.by_handle[handle].tokens, np.uint32)

    def _from_rank(self, index: int, node: str, messages: list[RankHello | Output | RankReport]) -> None:
        now_s = time.monotonic()
        self.watchdog.heard(index, now_s)
        for message in messages:
            if isinstance(message, RankHello):
                self._add_rank(index, node, message)
            elif index not in self.core.cluster.ranks:  # it is lost with its group, and its requests go on elsewhere
                continue
            elif isinstance(message, Output):
                self._stream_tokens(message)
                self.watchdog.moved(now_s)
            elif self.core.handle(index, message, now_s):
                self.poll_soon()

    def _add_rank(self, index: int, node: str, hello: RankHello) -> None:
        model = self.model_named()
        if self.first_rank is None:
            self.first_rank = hello
            model.model_key = hello.model_key
        if self.first_rank.runs_like(hello):
            self.core.add_rank(model, index, hello.incarnation, node, hello.max_tokens, hello.pid)
            self.poll_soon()
        else:
            cause = "it has other weights than the first rank had. Restart the service"
            self.faults["rank", str(index)] = cause
            log.error("rank %d gets no requests: %s.", index, cause)

    def _from_host(self, node: str, messages: list[HostHello | HostReport | Relayed]) -> None:
        now_s = time.monotonic()
        for message in messages:
            if isinstance(message, HostHello):
                state = message.incarnation, message.holder, message.key_state, message.for_peers, message.pid
                self.core.add_host(node, *state)
                self.poll_soon()
            elif self.core.handle(node, message, now_s):
                self.poll_soon()

    def _stream_tokens(self, output: Output) -> None:
        if self.events:
            if self._poll_is_due:  # KV events must hear of a request's start before its tokens
                self._poll_or_fail()
            self.events.generated(output)
        calls = self.calls.by_handle
        for handle, token in zip(output.handles.repeat(output.counts).tolist(), output.tokens.tolist(), strict=True):
            if call := calls.get(handle):
                if not call.tokens:
                    self.request_log.first_token(call)
                call.tokens.append(token)
                call.stream.notify(call)
        if output.logprobs:
            self._keep_logprobs(output.logprobs)

    def _keep_logprobs(self, logprobs: list[tuple[int, bytes]]) -> None:
        calls = self.calls
        for handle, data in logprobs:
            if not (call := calls.by_handle.get(handle)):
                continue
            share = self.core.shares[call.tenant]
            if not calls.add_logprobs(call, data):
                self.cancel(call, error_for(StatusCode.INTERNAL, NO_LOGPROBS))
            elif call.behind > RESERVED_LOGPROB_TOKENS and not calls.has_room(call.tenant, share):
                self.abort_for_retry(
                    (one for one in calls.by_handle.values() if one.stream is call.stream), LOGPROBS_NOT_READ
                )

    def _poll_or_fail(self) -> None:
        try:
            self._poll()
        except Exception as error:
            self.error = error

    def _poll(self) -> None:
        self._poll_is_due = False
        now_s = time.monotonic()
        messages, notices, wake_at_s = self.core.poll(now_s)
        by_target: dict[Target, list[Message]] = defaultdict(list)
        for target, message in messages:
            by_target[target].append(message)
        for target in by_target.keys() & self._links.keys():
            self._links[target].send(by_target[target])
        for notice in notices:
            self._on_notice(notice, now_s)
        self.watchdog.check(now_s)
        if wake_at_s <= now_s:
            self.poll_soon()
        elif wake_at_s < self._wake_at_s:
            if self._timer:
                self._timer.cancel()
            self._wake_at_s = wake_at_s
            self._timer = asyncio.get_running_loop().call_later(wake_at_s - now_s + TIMER_STEP_S, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._wake_at_s = math.inf
        self.poll_soon()

    def _on_notice(self, notice: Notice, now_s: float) -> None:
        if isinstance(notice, CacheTask):
            if waiter := self._waiters.get(notice):
                waiter.set()
        elif isinstance(notice, LogLine):
            log.log(getattr(logging, notice.level), "%s", notice.text, exc_info=notice.error)
        elif isinstance(notice, PrefixBroke):
            self.request_log.prefix_broke(notice.entry, self.calls.by_handle.get(notice.entry.handle))
        elif not isinstance(notice, Started | Ended):
            if self.events:
                self.events.handle(notice)
        elif call := self.calls.by_handle.get(notice.entry.handle):
            if isinstance(notice, Ended):
                self.finish(call, _end_of(call, notice))
                return
            if call.lease_id:
                self.watchdog.moved(now_s)
                if not self.settings.hosts_engine:
                    call.run = self.core.registry.runs.expect(notice.entry)
                call.stream.notify(call)
            else:
                if self.events:
                    self.events.started(notice.entry.scope, notice.entry.request, call.model.footprint)
                if call.rank is None:
                    self.request_log.started(notice.entry)
            call.rank = notice.rank


def cached_of(entry: RequestState) -> pb.CachedTokens:
    hit = entry.hit
    return pb.CachedTokens(device=hit.device_tokens, host=hit.host_tokens, disk=hit.disk_tokens, store=hit.store_tokens)


def prefix_break_of(entry: RequestState) -> pb.PrefixBreak | None:
    found = entry.hit.prefix_break
    return pb.PrefixBreak(token=found.token, lost_tokens=len(found.lost), exact=found.exact) if found else None


def _end_of(call: Call, ended: Ended) -> pb.Summary | KVTideError:
    if ended.cause:
        return error_for(StatusCode.UNAVAILABLE if ended.reason == "no_rank" else StatusCode.INTERNAL, ended.cause)
    if ended.reason in FAILURES:
        return error_for(*FAILURES[ended.reason])
    timing = ended.entry.timing
    return pb.Summary(
        request_id=call.request_id,
        finish_reason=pb.FINISH_REASON_STOP if ended.reason == "stop" else pb.FINISH_REASON_LENGTH,
        rank=call.rank,
        cached=cached_of(ended.entry),
        suspensions=timing.suspensions,
        queued_s=timing.queued_s,
        suspended_s=timing.suspended_s,
        prefix_break=prefix_break_of(ended.entry),
    )
