"""Tracks which weights computed SGLang's KV, through updates in place.

A sign is a message to SGLang's scheduler after which the weights may be different: an update, a flush or a resume.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

from sglang.srt.runtime_context import get_model, get_serving
from torch import distributed

from kvtide.core.pages.keys import Key, digest
from kvtide_service.connectors.introspect import wrap
from kvtide_service.connectors.parameters import parameters_digest
from kvtide_service.connectors.sglang.internals import CONTINUE, LOAD, SIGN, Scheduler

log = logging.getLogger(__name__)

Digest = Future[Key | None]  # of all workers' parameters. None if they cannot be read
TIMEOUT_S, POLL_S = 60.0, 0.002


class Workers:
    """Makes one digest of the parameters of all of a server's workers, since each shard's KV depends on every shard.

    They exchange digests through torch.distributed's store. A collective would deadlock a pipeline, whose first stage
    passes a message on only after it has handled it.
    """

    def __init__(self) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank, self._size = distributed.get_rank(), distributed.get_world_size()
        self._rounds = count()
        self._thread = ThreadPoolExecutor(1, "kvtide-digests")

    def combine(self, own: Key | None) -> "Future[Key | None]":
        """Every worker calls this equally often. The result is None if any has no digest, or does not call."""
        number = next(self._rounds)
        names = [f"kvtide/{number}/{rank}" for rank in range(self._size)]
        self._store.set(names[self._rank], own.hex() if own else "")
        return self._thread.submit(self._gather, names)

    def _gather(self, names: list[str]) -> Key | None:
        deadline_s = time.monotonic() + TIMEOUT_S
        while not self._store.check(names):  # its `wait` would block the other threads that use the store
            if time.monotonic() > deadline_s:
                log.warning("kvtide has no digest of some worker's parameters after %g s.", TIMEOUT_S)
                return None
            time.sleep(POLL_S)
        digests = self._store.multi_get(names)
        return digest(*digests) if all(digests) else None


class DigestWatch:
    """Takes a new digest after each sign of a change, before the next step. It runs in the scheduler's thread.

    While `digest()` returns one, all KV in SGLang's device and host tiers was computed by those parameters. So another
    is returned only after a flush, which also ends the operations that HiCache's threads have queued. Until that
    flush the tiers are stale: nothing is shared, and new requests get a namespace of their own in the radix tree.
    """

    def __init__(self, scheduler: Scheduler, workers: Workers) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self.configs = scheduler.configs()
        self._loading = not (scheduler.starting or scheduler.has_whole_weights)
        self._own = None if self._loading else parameters_digest(scheduler.models())
        self.latest = workers.combine(self._own)
        self._namespace = ""  # empty unless the tiers are stale
        self._namespaces = (f"kvtide-{number}" for number in count())
        self._steps_at_load: int | None = None
        self._steps_at_flush = scheduler.steps
        self._has_had_requests = not scheduler.starting  # since the last flush
        scheduler.wrap_messages(self._handle)
        scheduler.wrap_cache(self._new_request, self._flushed)
        if not scheduler.starting:  # an earlier update may have left its KV
            self._mark_stale()

    def digest(self) -> Digest | None:
        """Return the weights' digest, or None while nothing may be looked up or stored. Any thread may call this."""
        return None if self._loading or self._namespace else self.latest

    def _handle(self, message: str, act: Callable[[], object]) -> object:
        scheduler = self._scheduler
        if LOAD.fullmatch(message):
            self._before_load()
        elif message == CONTINUE and scheduler.has_whole_weights:
            self._take_digest()
        elif self._namespace and not self._loading and not scheduler.pipelined:
            scheduler.flush_if_idle()
        result = act()
        if message != CONTINUE and SIGN.fullmatch(message) and scheduler.has_whole_weights and not scheduler.paused:
            self._take_digest()
        return result

    def _before_load(self) -> None:
        scheduler = self._scheduler
        if self.digest():
            self._steps_at_load = scheduler.steps
            if not scheduler.pipelined:  # the replicas that have yet to be updated can use these pages
                scheduler.finish_transfers()
        self._distrust_caches()

    def _distrust_caches(self) -> None:
        """Stop sharing until the next digest, and mark any KV that SGLang has as computed by other weights."""
        self._loading = True
        self._scheduler.forget_derived()
        if self._has_kv():
            self._mark_stale()

    def _take_digest(self) -> None:
        scheduler = self._scheduler
        earlier, self._own = self._own, parameters_digest(scheduler.models())
        if not scheduler.in_lockstep:
            # The workers cannot agree to flush, so one that was changed without a load gives all a private key.
            mixed = self._own != earlier and self._has_kv() and not self._loading
            self._own = None if mixed else self._own
        latest = self._workers.combine(self._own)
        if scheduler.in_lockstep:
            if latest.result() is None or latest.result() != self.latest.result():
                self._distrust_caches()
            elif self._steps_at_load == scheduler.steps:  # the same weights again, and no others have run
                self._namespace = ""
        if self._namespace and not scheduler.pipelined:
            self._flush()
        self.latest = latest
        self._steps_at_load = None
        self._loading = False
        if self._namespace:
            log.warning("SGLang's cache may have KV of other weights, so kvtide is not used until it is flushed.")

    def _flush(self) -> None:
        if self._scheduler.paused:
            self._scheduler.retract_requests()
        self._scheduler.finish_transfers()
        self._scheduler.flush_if_idle()

    def _has_kv(self) -> bool:
        return self._has_had_requests or self._scheduler.steps != self._steps_at_flush

    def _mark_stale(self) -> None:
        self._namespace = next(self._namespaces)

    def _new_request(self) -> str:
        self._has_had_requests = True
        return self._namespace

    def _flushed(self) -> None:
        self._namespace = ""
        self._has_had_requests = False
        self._steps_at_flush = self._scheduler.steps


class SignWatch:
    """For an engine whose parameters cannot be followed: the first sign of a change ends its use of kvtide."""

    def __init__(self, scheduler: Scheduler | None, host_pool: Any, because: str) -> None:
        self.configs: list[dict[str, Any]] = []
        self._because = because
        self._names = _weights_names()
        self._stopped = False
        self.latest: Digest = Future()
        self.latest.set_result(None)
        log.warning("kvtide is used only until the first update of the weights or flush: %s.", because)
        wrap(host_pool, "clear", after=self._stop)  # as in every flush
        if scheduler:
            scheduler.wrap_messages(self._handle)

    def digest(self) -> Digest | None:
        if _weights_names() != self._names:
            self._stop()
        return None if self._stopped else self.latest

    def _handle(self, message: str, act: Callable[[], object]) -> object:
        if SIGN.fullmatch(message):
            self._stop()
        return act()

    def _stop(self) -> None:
        if not self._stopped:
            log.warning("the weights may have changed, so kvtide is not used until SGLang restarts: %s.", self._because)
        self._stopped = True


def watch_weights(scheduler: Scheduler | None, host_pool: Any) -> DigestWatch | SignWatch:
    if scheduler is None:
        return SignWatch(None, host_pool, "it cannot reach SGLang's scheduler")
    if scheduler.watch is None:
        because = scheduler.untracked_because()
        scheduler.watch = SignWatch(scheduler, host_pool, because) if because else DigestWatch(scheduler, Workers())
    watch: DigestWatch | SignWatch = scheduler.watch
    return watch


def _weights_names() -> tuple[str, str]:
    return get_model().model_path, get_serving().weight_version
