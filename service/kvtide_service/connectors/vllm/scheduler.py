"""The half of the connector in vLLM's scheduler: it finds hits, and says what the workers are to copy."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import wait
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import psutil

from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.connector import Attach, EngineHello, RequestFinished, RequestStarted
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.lease import lease_tag
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.prefill_rate import PrefillRate
from kvtide_service.connectors.session import HOLD_S
from kvtide_service.connectors.vllm.device import Device
from kvtide_service.connectors.vllm.hints import hints_of, session_of
from kvtide_service.connectors.vllm.hooks import EngineHooks, shares_experts
from kvtide_service.connectors.vllm.keys import RequestKeys
from kvtide_service.connectors.vllm.layout import plan_of
from kvtide_service.connectors.vllm.messages import PREEMPTION_WAIT_S, Block, Orders, Progress, Shard
from kvtide_service.connectors.vllm.received import ReceivedKV, awaits_remote_prefill
from kvtide_service.connectors.vllm.reporter import VllmReporter
from kvtide_service.connectors.vllm.retention import keep_every_window, mark_shared_prefix
from kvtide_service.connectors.vllm.sequence import Lookup, Sequence
from kvtide_service.connectors.vllm.settings import describe, given_salt

GRACE_S = 0.001  # a healthy host tier answers a look-up within this, so a miss need not cost its request a step
IDLE_GRACE_S = 0.02  # the wait when nothing else can run, since empty steps would only delay the answer
# Host look-ups in one step, since each pins slots. With more requests waiting, a new one is looked up only in its turn.
MAX_LOOKUPS = 64


class SchedulerSide:
    def __init__(
        self, config: Any, cache: Any, manager: Any, shards: list[Shard], hooks: EngineHooks, options: Options
    ) -> None:
        self._plan = plan = plan_of(config, cache, manager.coordinator.single_type_managers, shards)
        self._footprint = Footprint(plan.served.paging.layout())
        keep_every_window(manager.coordinator, self._footprint)
        self._config = config
        self._manager = manager
        self._options = options
        self._size = self._footprint.block_size
        self._drafts = bool(config.speculative_config and config.speculative_config.method not in ("ngram", "suffix"))
        self._in_lockstep = shares_experts(config)  # so its empty steps still serve the other DP ranks
        self._sequences: dict[str, Sequence] = {}
        self._waiting = 0  # requests that have never been given pages
        self._preempted_count = 0
        self._handles = count(time.time_ns())
        self._hooks = hooks
        self._device = Device(manager.block_pool, plan, hooks.touch)
        self._received = ReceivedKV(manager) if hooks.has_other_connectors and not options.trust_received else None
        self._orders = Orders()
        self._full_lanes = np.array([plan.tracks[lane.track].kind == "full" for lane in plan.lanes])
        self._flushed = False  # in this step, the look-ups have been sent
        self._lookups = 0  # in this step
        self._resuming = False  # in this step, a preempted request waits for its look-up
        self._stepped_s = 0.0
        self._prefill_rate = PrefillRate()
        self._stats = Counter[str]()  # since vLLM last took them

        started_s = psutil.Process().create_time() if hooks.found else math.inf
        has_state = any(track.kind == "state" for track in plan.tracks)
        identity = plan.identity(describe(config, options.weights, started_s, has_state), hooks.first_digest())
        self._client = Client(options, Attach(self._footprint.page_bytes, plan.served, is_rank=True))
        self._scope = Scope(served_name=plan.served.name)
        self._keys = RequestKeys(identity, self._sequences, manager, self._device, hooks, self._client)
        hooks.install(self._follow_weights, self._keys.check_adapter)
        self._client.settle()
        self._keys.follow_epochs()

        hello = EngineHello(
            os.getpid(),
            plan.served,
            options.address,
            config.parallel_config.data_parallel_index,
            plan.pool_bytes,
            config.scheduler_config.max_num_seqs,
            time.time_ns(),
        )
        self._reporter = VllmReporter(hello, self._sequences, self._device, self._keys, hooks)
        self._client.post(partial(self._reporter.run, self._client))
        self._client.flush()

    def close(self) -> None:
        self._client.close()

    def add(self, request: Any) -> None:
        lora = request.lora_request
        scope = self._scope._replace(salt=given_salt(self._config, request), adapter=lora.lora_name if lora else "")
        tag = lease_tag(request.request_id, scope.salt)
        sequence = Sequence(request, next(self._handles), scope, time.monotonic(), tag)
        self._keys.add(sequence)
        self._sequences[request.request_id] = sequence
        self._waiting += 1
        if self._waiting <= MAX_LOOKUPS:
            sequence.extend(request.num_tokens // self._size, self._size)
            self._look_up(sequence, len(list(takewhile(self._device.keys[0].__contains__, sequence.keys))))

    def match(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens can be loaded beyond vLLM's own hit. None tells vLLM to ask again next step."""
        sequence = self._sequences[request.request_id]
        if self._resuming and not sequence.began:  # or it would take the room of the preempted request before it
            return None
        tokens = self._match(sequence, local_tokens)
        self._resuming |= sequence.preempted and tokens is None
        return tokens

    def _match(self, sequence: Sequence, local_tokens: int) -> int | None:
        request = sequence.request
        first = local_tokens // self._size
        now_s = time.monotonic()
        if self._hooks.stale:  # another DP rank has yet to take the digest of its experts
            return None
        if not sequence.began:
            reading = (adapter := self._keys.adapter(sequence)) and adapter.digest and not adapter.digest.done()
            if reading and self._client.session and now_s < sequence.arrival_s + self._options.wait_s:
                return None
            self._keys.root(sequence)
            sequence.device_tokens = local_tokens
        if sequence.skips_connectors:  # it starts with vLLM's own hit, so an invalidation must be applied after that
            return 0
        if (lookup := sequence.lookup) and lookup.blocks.stop * self._size >= request.num_tokens:
            lookup = None  # another connector has cut the prompt short since
        if not lookup or lookup.blocks.start > first or now_s > sequence.stale_s:
            if self._lookups >= MAX_LOOKUPS:
                return None
            # What vLLM has kept of a preempted request shrinks while it waits, so one look-up covers all of it.
            lookup = self._look_up(sequence, 0 if sequence.preempted else first)
        if lookup and not self._flushed:
            self._client.flush()
            self._flushed = True
            if lookup.asked_s > self._stepped_s:
                wait([lookup.hold], IDLE_GRACE_S if self._waiting == len(self._sequences) else GRACE_S)
        # The tier sends any earlier invalidation before its answer. That may have evicted vLLM's own hit, so ask again.
        answered = not lookup or lookup.hold.done()
        if self._keys.follow_epochs() or not answered:
            return None
        sequence.stale_s = min(sequence.stale_s, now_s + HOLD_S)  # from its first use, so it is used at least once
        return self._loadable_tokens(sequence, lookup, first) if lookup else 0

    def _loadable_tokens(self, sequence: Sequence, lookup: Lookup, first: int) -> int | None:
        """Return the hit beyond block `first`, or None if a preempted request should wait for its stores to end."""
        hold = lookup.hold.result()
        stores_may_be_late = lookup.asked_s < sequence.stored_by_s
        if not (hold or stores_may_be_late):
            return 0
        present = np.zeros((len(self._plan.lanes), lookup.blocks.stop), np.bool_)
        present[:, :first] = True
        if hold:
            groups, blocks = np.divmod(hold.indices, max(1, len(lookup.blocks)))
            present[groups, lookup.blocks.start + blocks] = True
        if stores_may_be_late and not present[self._full_lanes, : sequence.computed // self._size].all():
            sequence.release()
            return None
        hit = self._footprint.longest_hit(present, lookup.blocks.stop * self._size)
        mark_shared_prefix(sequence.request, present, hit, self._footprint)
        if self._drafts and hit:  # a drafter's KV at the end of a block depends on the token after it
            hit = self._footprint.longest_hit(present[:, : hit // self._size - 1], hit - self._size)
        sequence.loadable = range(first, max(first, hit // self._size))
        return len(sequence.loadable) * self._size

    def allocated(self, request: Any, external_tokens: int) -> None:
        sequence = self._sequences[request.request_id]
        if not sequence.began:
            sequence.began = True
            sequence.host_tokens = external_tokens
            self._waiting -= 1
            self._keys.check_adapter(request.lora_request)  # vLLM may read its files only now
        sequence.recorded = 0
        sequence.loading = external_tokens > 0
        if self._received and not self._received.is_trusted(request.request_id, external_tokens):
            sequence.stop_sharing(self._client)
        if not external_tokens:
            sequence.release()
            return
        depths = sequence.loadable[: -(-external_tokens // self._size)]
        self._orders.loads[request.request_id] = [block for block, _ in self._blocks(sequence, depths)]

    def loaded(self, ended: Iterable[str], failed: Collection[str]) -> None:
        for request_id in ended:
            if (sequence := self._sequences.get(request_id)) and sequence.loading:
                self._hooks.skip_sleep = True
                sequence.release()
                if request_id in failed:
                    self._count({"failed_copies": 1})
                    sequence.failed_tokens = sequence.loadable.stop * self._size
                    sequence.host_tokens = 0

    def progressed(self, progress: Progress) -> None:
        self._count(progress.counters)
        self._hooks.stale |= progress.weights_touched

    def take_stats(self) -> dict[str, int]:
        stats, self._stats = self._stats, Counter()
        return dict(stats)

    def orders(self, step: Any) -> Orders:
        storing = self._client.session is not None and not self._hooks.stale
        for sequence in filter(None, map(self._sequences.get, step.preempted_req_ids or ())):
            self._preempted(sequence)
        for request_id, tokens in step.num_scheduled_tokens.items():
            sequence = self._sequences[request_id]
            if sequence.preempted:
                self._resumed(sequence)
            request = sequence.request
            # Drafts, and tokens that an earlier step is still sampling, are not among its tokens.
            sequence.computed = min(request.num_computed_tokens + tokens, request.num_tokens)
            full = sequence.computed // self._size
            if not sequence.announced:
                self._announce(sequence)
            if full > sequence.recorded:
                self._record_blocks(sequence, range(sequence.recorded, full), storing and sequence.shared)
                sequence.recorded = full
        self._record_states(step.kv_connector_block_state.boundary_state_offloads, storing)
        if step.num_scheduled_tokens:
            self._reporter.counters["steps"] += 1
        if not self._flushed:
            self._client.flush()
        self._flushed = False
        self._lookups = 0
        self._stepped_s = time.monotonic()
        self._resuming = False
        prompt_tokens = step.total_num_scheduled_tokens - len(step.num_scheduled_tokens)
        self._reporter.counters.update(self._prefill_rate.scheduled(prompt_tokens, self._stepped_s))
        orders, self._orders = self._orders, Orders()
        orders.preempts = self._preempted_count > 0
        orders.idle = 0 < len(orders.loads) == len(self._sequences) and not self._in_lockstep
        self._hooks.skip_sleep |= orders.idle
        orders.reused, self._device.reused = self._device.reused, []
        # Requests that share a prefix may all have it for storing in one step.
        orders.stores = list({(block.key, block.track): block for block in orders.stores}.values())
        if orders.loads or orders.stores:
            orders.lanes = self._plan.lanes
        return orders

    def finished(self, request: Any) -> None:
        if self._received:
            self._received.forget(request.request_id)
        if (sequence := self._sequences.pop(request.request_id, None)) is None:
            return
        sequence.release()
        sequence.end_hold(self._client)
        if not sequence.began:
            self._waiting -= 1
        if sequence.preempted:
            self._preempted_count -= 1
        if sequence.announced:
            generated = request.num_output_tokens
            completed = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED", "FINISHED_REPETITION")
            could_stop = completed and not sequence.has_exact_length
            keys = sequence.keys[request.num_prompt_tokens // self._size :] if sequence.shared else []
            self._reporter.finished(RequestFinished(sequence.handle, generated, could_stop, keys, hints_of(request)))

    def _preempted(self, sequence: Sequence) -> None:
        if not sequence.preempted:
            self._preempted_count += 1
        sequence.preempted = True
        self._reporter.counters["suspensions"] += 1
        if sequence.shared and sequence.recorded:
            sequence.stored_by_s = time.monotonic() + PREEMPTION_WAIT_S
            prefix = Prefix.whole(sequence.keys[: sequence.recorded], self._footprint)
            sequence.hold(self._client, prefix.select(np.ones((len(prefix.keys), sequence.recorded), np.bool_)))

    def _resumed(self, sequence: Sequence) -> None:
        sequence.preempted = False
        self._preempted_count -= 1
        sequence.end_hold(self._client)
        self._reporter.counters["recomputed_tokens"] += max(0, sequence.computed - sequence.request.num_computed_tokens)

    def _follow_weights(self, parameters: Key | None) -> None:
        if self._keys.follow_weights(parameters):
            self._count({"weight_changes": 1})

    def _count(self, counters: Mapping[str, int]) -> None:
        self._stats.update(counters)
        self._reporter.counters.update(counters)

    def _look_up(self, sequence: Sequence, first: int) -> Lookup | None:
        """Look up the blocks from `first` on. A request whose load has failed gets no other, or it might never run."""
        sequence.release()
        request = sequence.request
        session = self._client.session
        if not (session and sequence.shared) or self._hooks.stale:
            return None
        if sequence.failed_tokens or sequence.skips_connectors:
            return None
        if self._hooks.has_other_connectors and awaits_remote_prefill(request):
            return None  # only one connector loads for a request, and a hit of ours would leave the rest to compute
        end = (request.num_tokens - 1) // self._size  # the last token is run, for its logits
        if not end:
            return None
        self._lookups += 1
        sequence.stale_s = math.inf
        sequence.extend(end, self._size)
        blocks = range(min(first, end), end)
        keys = Prefix.whole(sequence.keys[blocks.start : end], self._footprint).keys_from(0)
        hold = partial(session.hold, keys, max(1, len(blocks)) * self._size * self._prefill_rate.token_s)
        sequence.lookup = Lookup(blocks, time.monotonic(), session, self._client.post(hold))
        return sequence.lookup

    def _blocks(self, sequence: Sequence, depths: range) -> Iterator[tuple[Block, bool]]:
        """Yield the blocks that vLLM has pages for, each with whether vLLM caches it for other requests."""
        groups = self._manager.get_blocks(sequence.request.request_id).blocks
        for number, track in enumerate(self._plan.tracks):
            pages = groups[track.group][depths.start * track.per_block + track.part :: track.per_block]
            for depth, page in zip(depths, pages, strict=False):
                if not page.is_null:
                    block = Block(sequence.keys[depth], number, page.block_id, depth, sequence.label)
                    yield block, page.block_hash is not None

    def _record_blocks(self, sequence: Sequence, depths: range, storing: bool) -> None:
        """Record newly filled blocks, and store them. Of a window, only those that vLLM caches can ever be hit."""
        sequence.extend(depths.stop, self._size)
        tracks = self._plan.tracks
        blocks = list(self._blocks(sequence, depths))
        # A hit needs all of a block, even if a window starts in a later one of vLLM's smaller blocks.
        keeps = {(tracks[block.track].group, block.depth) for block, kept in blocks if kept}
        for block, kept in blocks:
            track = tracks[block.track]
            if kept:
                self._device.record(block)
            if storing and track.kind != "state" and (track.kind == "full" or (track.group, block.depth) in keeps):
                self._orders.stores.append(block)

    def _record_states(self, offered: dict[str, list[tuple[int, int, int]]], storing: bool) -> None:
        """Store the recurrent states that vLLM offers. The block table does not say which tokens each has seen."""
        for request_id, states in offered.items():
            if not (storing and (sequence := self._sequences.get(request_id)) and sequence.shared):
                continue
            for group, block_id, tokens in states:
                if tokens % self._size == 0 and 0 < tokens <= sequence.request.num_tokens:
                    sequence.extend(blocks := tokens // self._size, self._size)
                    track = next(n for n, track in enumerate(self._plan.tracks) if track.group == group)
                    key = sequence.keys[blocks - 1]
                    self._orders.stores.append(Block(key, track, block_id, blocks - 1, sequence.label))

    def _announce(self, sequence: Sequence) -> None:
        """Tell the coordinator that a request has had its first step."""
        sequence.announced = True
        request = sequence.request
        if self._client.session:
            sequence.extend(blocks := request.num_prompt_tokens // self._size, self._size)
            tokens = np.array(request.all_token_ids[: request.num_prompt_tokens], np.uint32)
            keys = sequence.keys[:blocks] if sequence.shared else []
            asked = Request(sequence.handle, tokens, sequence.max_tokens, sequence.root, keys, label=sequence.label)
            hits = sequence.device_tokens, sequence.host_tokens, sequence.failed_tokens
            names = sequence.scope.salt, sequence.scope.adapter
            self._reporter.started.append(RequestStarted(asked, *names, *hits, session_of(request), sequence.lease_tag))
