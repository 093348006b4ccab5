"""The half of the connector in vLLM's scheduler: it finds hits, and says what the workers are to copy."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import wait
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np

from kvtide.core.connected import Attach, Began, EngineHello, Left
from kvtide.core.epochs import BY_ADAPTER
from kvtide.core.footprint import Footprint
from kvtide.core.messages import NO_MEMO, Request
from kvtide.core.prefix import Prefix
from kvtide.core.queue import Scope
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.identity import private_key
from kvtide_service.connectors.lineage import Lineage
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.session import HOLD_S
from kvtide_service.connectors.vllm.adapters import Adapters, known_digest
from kvtide_service.connectors.vllm.device import Device
from kvtide_service.connectors.vllm.layout import plan_of
from kvtide_service.connectors.vllm.messages import Block, Orders, Shard
from kvtide_service.connectors.vllm.reporter import Reporter
from kvtide_service.connectors.vllm.sequence import Lookup, Sequence, has_keys

log = logging.getLogger(__name__)

GRACE_S = 0.001  # a tier that is well answers within this, so a miss need not cost its request a step
IDLE_GRACE_S = 0.02  # with nothing else to run, empty steps would only keep the answer from being read
# In one step, since each holds slots. With more requests than this waiting, a new one's is left until its turn comes.
MAX_LOOKUPS = 64


class SchedulerSide:
    def __init__(self, config: Any, cache: Any, manager: Any, shards: list[Shard], options: Options) -> None:
        self._plan = plan = plan_of(config, cache, manager.coordinator.single_type_managers, shards, options.weights)
        self._footprint = Footprint(plan.served.paging.layout())
        self._manager, self._options, self._size = manager, options, self._footprint.block_size
        self._model_key = plan.served.model_key
        self._caching = config.cache_config.enable_prefix_caching
        self._drafts = bool(config.speculative_config and config.speculative_config.method not in ("ngram", "suffix"))
        self._sequences: dict[str, Sequence] = {}
        self._waiting = 0
        self._handles = count(time.time_ns())
        self._device, self._adapters = Device(manager.block_pool, plan), Adapters()
        self._lineage = Lineage.of(NO_MEMO)
        self._orders = Orders()
        self._flushed, self._lookups = False, 0  # in this step
        self._stepped_s = 0.0
        hello = EngineHello(
            os.getpid(),
            plan.served,
            options.address,
            config.parallel_config.data_parallel_index,
            plan.pool_bytes,
            config.scheduler_config.max_num_seqs,
        )
        self._reporter = Reporter(hello, self._sequences, self._device, self._adapters)
        self._client = Client(options, Attach(self._footprint.page_bytes, plan.served))
        self._client.post(partial(self._reporter.run, self._client))
        self._client.flush()
        self._client.settle()

    def close(self) -> None:
        self._client.close()

    def add(self, request: Any) -> None:
        self._follow_epochs()
        lora, salt = request.lora_request, request.cache_salt or ""
        scope = Scope(self._lineage.tenant_of(salt), salt, lora.lora_name if lora else "")
        label, adapter = self._lineage.epochs.label(scope), None
        if lora:
            adapter, changed = self._adapters.meet(lora)
            if changed:  # vLLM's own hashes know an adapter only by its name and path
                self._purge(lambda other: not (other ^ label) & BY_ADAPTER)
        sequence = Sequence(request, next(self._handles), scope, label, adapter, time.monotonic())
        self._sequences[request.request_id] = sequence
        self._waiting += 1
        self._root(sequence)
        if self._waiting <= MAX_LOOKUPS:
            sequence.extend(request.num_tokens // self._size, self._size)
            self._look_up(sequence, len(list(takewhile(self._device.keys[0].__contains__, sequence.keys))))

    def match(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that can be loaded beyond those that vLLM has. None tells it to ask again in the next step."""
        sequence, first, now_s = self._sequences[request.request_id], local_tokens // self._size, time.monotonic()
        if not sequence.began:
            reading = sequence.adapter and sequence.adapter.digest and not sequence.adapter.digest.done()
            if reading and self._client.session and now_s < sequence.arrival_s + self._options.wait_s:
                return None
            self._root(sequence)
            sequence.device_tokens = local_tokens
        if not (lookup := sequence.lookup) or lookup.blocks.start > first or now_s > sequence.stale_s:
            if self._lookups >= MAX_LOOKUPS:
                return None
            lookup = self._look_up(sequence, first)
        if lookup and not self._flushed:
            self._flush()
            if lookup.asked_s > self._stepped_s:
                wait([lookup.hold], IDLE_GRACE_S if self._waiting == len(self._sequences) else GRACE_S)
        # An answer comes after word of any earlier invalidation, and that may have taken vLLM's own hit away.
        answered = not lookup or lookup.hold.done()
        if self._follow_epochs() or not answered:
            return None
        sequence.stale_s = min(sequence.stale_s, now_s + HOLD_S)  # from its first use, or it might never have one
        if not (lookup and (hold := lookup.hold.result())):
            return 0
        present = np.zeros((len(self._plan.lanes), lookup.blocks.stop), np.bool_)
        present[:, :first] = True
        groups, blocks = np.divmod(hold.indices, max(1, len(lookup.blocks)))
        present[groups, lookup.blocks.start + blocks] = True
        hit = self._footprint.longest_hit(present, lookup.blocks.stop * self._size)
        if self._drafts and hit:  # a drafter's KV at the end of a block depends on the token after it
            hit = self._footprint.longest_hit(present[:, : hit // self._size - 1], hit - self._size)
        sequence.loadable = range(first, max(first, hit // self._size))
        return len(sequence.loadable) * self._size

    def allocated(self, request: Any, external_tokens: int) -> None:
        sequence = self._sequences[request.request_id]
        if not sequence.began:
            sequence.began, sequence.host_tokens = True, external_tokens
            self._waiting -= 1
        sequence.noted = 0
        if not external_tokens:
            self._release(sequence)
            return
        depths = sequence.loadable[: -(-external_tokens // self._size)]
        self._orders.loads[request.request_id] = [block for block, _ in self._blocks(sequence, depths)]

    def loaded(self, ended: Iterable[str], failed: Collection[str]) -> None:
        for request_id in ended:
            if sequence := self._sequences.get(request_id):
                self._release(sequence)
                if request_id in failed:
                    self._reporter.counters["failed_copies"] += 1
                    sequence.failed_tokens = sequence.loadable.stop * self._size
                    sequence.host_tokens = 0

    def orders(self, step: Any) -> Orders:
        storing = self._client.session is not None
        for request_id, tokens in step.num_scheduled_tokens.items():
            sequence = self._sequences[request_id]
            request = sequence.request
            # Drafts, and tokens that an earlier step is still sampling, are not among its tokens.
            full = min(request.num_computed_tokens + tokens, request.num_tokens) // self._size
            if not sequence.announced:
                self._announce(sequence)
            if full > sequence.noted:
                self._note(sequence, range(sequence.noted, full), storing and sequence.shared)
                sequence.noted = full
        self._note_states(step.kv_connector_block_state.boundary_state_offloads, storing)
        self._reporter.counters["steps"] += bool(step.num_scheduled_tokens)
        if not self._flushed:
            self._flush()
        self._flushed, self._lookups, self._stepped_s = False, 0, time.monotonic()
        orders, self._orders = self._orders, Orders()
        orders.reused, self._device.reused = self._device.reused, []
        # Requests that share a prefix may all have it for storing in one step.
        orders.stores = list({(block.key, block.track): block for block in orders.stores}.values())
        if orders.loads or orders.stores:
            orders.lanes = self._plan.lanes
        return orders

    def finished(self, request: Any) -> None:
        if (sequence := self._sequences.pop(request.request_id, None)) is None:
            return
        self._release(sequence)
        self._waiting -= not sequence.began
        if sequence.announced:
            _, generated, _, exact, _ = sequence.load()
            loose = not exact and request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
            keys = sequence.keys[request.num_prompt_tokens // self._size :] if sequence.shared else []
            self._reporter.left.append((time.monotonic(), Left(sequence.handle, generated, loose, keys)))

    def go_private(self) -> None:
        """vLLM asks for this when its weights may have changed, and then their files no longer name them."""
        log.warning("vLLM has reset its connector, so from now on no other process can reuse this one's KV")
        self._model_key = private_key()
        self._root_all()

    def _flush(self) -> None:
        self._client.flush()
        self._flushed = True

    def _root(self, sequence: Sequence) -> None:
        """Bring its keys up to date. One that has begun keeps them, and if they are stale it stores no more."""
        sequence.scope = sequence.scope._replace(tenant=self._lineage.tenant_of(sequence.scope.salt))
        sequence.label = self._lineage.epochs.label(sequence.scope)
        content = known_digest(sequence.adapter) if sequence.adapter else b""
        root = None
        if self._lineage.memo.version and content is not None and has_keys(sequence.request, self._caching):
            root = self._lineage.epochs.root(sequence.scope._replace(model=self._model_key, adapter_digest=content))
        if root == sequence.root or (root is None and sequence.root and not sequence.shared):
            return
        if sequence.began:
            sequence.shared = False
        else:
            self._release(sequence)
            sequence.root, sequence.shared, sequence.keys = root or private_key(), root is not None, []

    def _root_all(self) -> None:
        for sequence in self._sequences.values():
            self._root(sequence)

    def _follow_epochs(self) -> bool:
        """Returns whether they have changed."""
        first = self._lineage
        for lineage in self._client.lineages():
            if lineage.memo.version != (known := self._lineage).memo.version:
                self._lineage = lineage
                if covers := lineage.invalidated_since(known.memo):
                    self._purge(covers)
        if self._lineage is not first:
            self._root_all()
        return self._lineage is not first

    def _purge(self, covers: Callable[[int], bool]) -> None:
        self._device.purge(covers)
        for sequence in self._sequences.values():
            if sequence.began and covers(sequence.label):
                request, sequence.shared = sequence.request, False
                groups = self._manager.get_blocks(request.request_id).blocks
                self._device.evict({block.block_id for blocks in groups for block in blocks if not block.is_null})
                request.cache_salt = private_key().hex()  # so nobody can hit what vLLM caches of it from now on
                request.block_hashes.clear()
                request.update_block_hashes()

    def _look_up(self, sequence: Sequence, first: int) -> Lookup | None:
        """From this block on. A request whose load has failed is not offered another, or it might never run."""
        self._release(sequence)
        request, session = sequence.request, self._client.session
        if not (session and sequence.shared) or sequence.failed_tokens:
            return None
        end = (request.num_tokens - 1) // self._size  # the last token is run, for its logits
        if not end:
            return None
        self._lookups, sequence.stale_s = self._lookups + 1, math.inf
        sequence.extend(end, self._size)
        blocks = range(min(first, end), end)
        keys = Prefix.whole(sequence.keys[blocks.start : end], self._footprint).keys_from(0)
        sequence.lookup = Lookup(blocks, time.monotonic(), session, self._client.post(partial(session.hold, keys)))
        return sequence.lookup

    def _release(self, sequence: Sequence) -> None:
        lookup, sequence.lookup = sequence.lookup, None
        if lookup and (not lookup.hold.done() or lookup.hold.result()):
            self._client.post(partial(lookup.session.release, lookup.hold))

    def _blocks(self, sequence: Sequence, depths: range) -> Iterator[tuple[Block, bool]]:
        """Those that vLLM has pages for, and whether it keeps each for other requests."""
        groups = self._manager.get_blocks(sequence.request.request_id).blocks
        for number, track in enumerate(self._plan.tracks):
            pages = groups[track.group][depths.start * track.per_block + track.part :: track.per_block]
            for depth, page in zip(depths, pages, strict=False):
                if not page.is_null:
                    block = Block(sequence.keys[depth], number, page.block_id, depth, sequence.label)
                    yield block, page.block_hash is not None

    def _note(self, sequence: Sequence, depths: range, storing: bool) -> None:
        """Of a window, only what vLLM would keep itself is stored: no hit ends anywhere else."""
        sequence.extend(depths.stop, self._size)
        for block, kept in self._blocks(sequence, depths):
            kind = self._plan.tracks[block.track].kind
            if kept:
                self._device.name(block)
            if storing and (kind == "full" or (kept and kind != "state")):
                self._orders.stores.append(block)

    def _note_states(self, offered: dict[str, list[tuple[int, int, int]]], storing: bool) -> None:
        """A recurrent state's place in the table does not say which tokens it has seen, so vLLM names each."""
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
        sequence.announced, request = True, sequence.request
        if self._client.session:
            sequence.extend(blocks := request.num_prompt_tokens // self._size, self._size)
            tokens = np.array(request.all_token_ids[: request.num_prompt_tokens], np.uint32)
            keys = sequence.keys[:blocks] if sequence.shared else []
            asked = Request(sequence.handle, tokens, request.max_tokens, sequence.root, keys, label=sequence.label)
            hits = sequence.device_tokens, sequence.host_tokens, sequence.failed_tokens
            self._reporter.began.append(Began(asked, sequence.scope.salt, sequence.scope.adapter, *hits))
