"""The connector's hooks in vLLM's engine core and workers, which are private to vLLM.

vLLM gives a connector no access to the model, and does not tell it when weights are loaded. So each half of the
connector finds the object that is creating it, the engine core or the worker, and wraps the methods through which
weights can change. Weights are "touched" from a call of such a method until their digest has been taken again.
"""

import logging
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch.distributed as dist
import vllm
from packaging.specifiers import SpecifierSet
from torch import nn
from torch._C._distributed_c10d import HashStore, Store

from kvtide.core.pages.keys import Key, digest
from kvtide.transfer.device import Staging
from kvtide_service.connectors.introspect import Hook, calling_instance, wrap
from kvtide_service.connectors.parameters import parameters_digest

log = logging.getLogger("vllm.kvtide")  # vLLM shows only its own loggers' messages below a warning

TESTED = SpecifierSet(">=0.33,<0.37")
POLL_S = 0.05
PENDING = b"pending"  # a worker's weights have been touched, and it has yet to take their digest
UNKNOWN = b"unknown"  # it cannot read them
TOUCHES = "kvtide/touches"
# Calls that vLLM makes to its workers in ordinary serving: for a readiness probe, and after a late-interaction score.
READ_ONLY_CALLS = ("has_incomplete_weight_update", "release_late_interaction_query_cache")


class WorkerWeights:
    """What one of vLLM's workers knows of the weights that its KV depends on.

    DP ranks that share experts have a scheduler each, and one's update changes the KV of all. So their workers keep
    their digests in the store of their process group, beside a count of the times that any was touched. A worker whose
    KV depends on no other scheduler's has a store of its own.
    """

    loads_in_this_process = 0

    def __init__(self, models: Callable[[], list[nn.Module]], store: Store, rank: int, ranks: int) -> None:
        self._models = models
        self._store = store
        self._slots = [f"kvtide/digest/{other}" for other in range(ranks)]
        self._slot = self._slots[rank]
        self._known_at = -1  # the count of touches at the last digest
        self.touch()

    @property
    def current(self) -> bool:
        """Whether the scheduler's last digest still holds."""
        return self._store.add(TOUCHES, 0) == self._known_at

    def touch(self) -> None:
        self.pending = True
        self._store.set(self._slot, PENDING)  # type: ignore[arg-type]
        self._store.add(TOUCHES, 1)

    def loading(self) -> None:
        WorkerWeights.loads_in_this_process += 1
        self.touch()

    def publish(self) -> None:
        """Take this worker's digest, if it has been touched since the last."""
        if self.pending:
            self.pending = False
            self._store.set(self._slot, parameters_digest(self._models()) or UNKNOWN)  # type: ignore[arg-type]

    def digest(self) -> Key:
        """Return the combined digest of all the workers in the store, or PENDING, or UNKNOWN."""
        self.publish()
        touches = self._store.add(TOUCHES, 0)
        parts = [self._store.get(slot) for slot in self._slots]
        if PENDING in parts:
            return PENDING
        self._known_at = touches
        return UNKNOWN if UNKNOWN in parts else digest(*parts)


def is_tested() -> bool:
    return TESTED.contains(vllm.__version__, prereleases=True)


def shares_experts(config: Any) -> bool:
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


class EngineHooks:
    """In the scheduler's process. A reset, a pause, a wake or a call to the workers makes the weights `stale`.

    Their digest is taken before the next step that has work, because a pause resets the caches before the update.
    """

    def __init__(self) -> None:
        self.stale = False
        self.skip_sleep = False  # the step under way runs no model, but the next one may
        self._core = calling_instance("vllm", "EngineCore")
        self._scheduler = calling_instance("vllm", "SchedulerInterface")
        self.has_other_connectors = calling_instance("vllm", "MultiConnector") is not None
        self._on_digest: Callable[[Key | None], None]
        self._local_loads = WorkerWeights.loads_in_this_process
        if self._scheduler:  # by default it fails a request whose load has failed, also inside a MultiConnector
            self._scheduler.recompute_kv_load_failures = True
        # DP ranks that share experts must know that no model has run, since they then run a dummy batch.
        in_lockstep = calling_instance("vllm", "DPEngineCoreProc") is not None
        if is_tested() and calling_instance("vllm", "EngineCoreProc") and not in_lockstep:
            self._core.step = self._without_sleep(self._core.step)
            self._core.step_with_batch_queue = self._without_sleep(self._core.step_with_batch_queue)

    @property
    def found(self) -> bool:
        return self._core is not None

    @property
    def is_paused(self) -> bool:
        """An engine that is shutting down counts: it finishes its requests, and aborts any new one."""
        stopped = self.found and (self._core.model_executor.is_sleeping or getattr(self._core, "shutdown_state", 0))
        return bool(stopped or getattr(self._scheduler, "pause_state", 0))

    def ask_workers(self, what: str) -> list[Any]:
        """Call one of the methods that `hook_worker` was given, in every worker."""
        answers: list[Any] = self._core.model_executor.collective_rpc("kvtide_call", args=(what,))
        return answers

    def first_digest(self) -> Key | None:
        if not (self.found and is_tested()):
            log.warning(
                "kvtide cannot read the weights of vLLM %s, since it is tested with %s. This engine will stop sharing "
                "its KV at its first reset, pause or update of weights. Upgrade kvtide.",
                *(vllm.__version__, TESTED),
            )
        if not self.found:
            return None
        while PENDING in (parts := self.ask_workers("digest")):
            time.sleep(POLL_S)
        return _combined(parts)

    def install(self, on_digest: Callable[[Key | None], None], on_adapter: Callable[..., None]) -> None:
        """`on_adapter` is called before an adapter is loaded, and again afterwards."""
        self._on_digest = on_digest
        if not self.found:
            return
        _wrap(self._core, "collective_rpc", self._before_call)
        for name in "wake_up", "resume_scheduler":
            _wrap(self._core, name, lambda *_, **__: self.touch())
        _wrap(self._core, "add_lora", lambda lora: on_adapter(lora, reloading=lora.load_inplace), on_adapter)
        _wrap(self._scheduler, "schedule", self._before_schedule)
        _wrap(self._core, "execute_dummy_batch", self._refresh)  # an idle DP rank's experts serve the others

    def touch(self) -> None:
        """Note that the weights may be about to change, or may have changed."""
        if self.found:
            self.stale = True
            self.ask_workers("touch")
        else:
            self._on_digest(None)

    def reset_encoder_cache(self) -> None:
        if self.found:
            self._scheduler.reset_encoder_cache()
            self._core.model_executor.reset_encoder_cache()

    def _without_sleep(self, step: Callable[[], tuple[object, bool]]) -> Callable[[], tuple[object, bool]]:
        """Wrap a step so that it claims to have run the model if `skip_sleep` was set during it.

        vLLM sleeps for a millisecond after any step that runs no model, even if a load has ended in that step. Its only
        other use of the answer is to fetch draft tokens, so an engine that does that is told the truth.
        """

        def wrapped() -> tuple[object, bool]:
            self.skip_sleep = False
            outputs, ran_model = step()
            fetches_drafts = self._core.check_for_draft_tokens and not self._core.async_scheduling
            return outputs, ran_model or (self.skip_sleep and not fetches_drafts)

        return wrapped

    def _before_call(self, method: object, *_: object, **__: object) -> None:
        if method not in READ_ONLY_CALLS:
            self.touch()

    def _before_schedule(self, *_: object, **__: object) -> None:
        if self._local_loads != WorkerWeights.loads_in_this_process:  # a trainer that runs vLLM in its own process
            self._local_loads = WorkerWeights.loads_in_this_process
            self.stale = True
        if self.stale and self._scheduler.has_unfinished_requests():
            self._refresh()

    def _refresh(self) -> None:
        if self.stale and not self._core.model_executor.is_sleeping:
            parts = self.ask_workers("digest")
            if PENDING not in parts:
                self.stale = False
                self._on_digest(_combined(parts))


def hook_worker(config: Any, hello: Callable[[], object]) -> WorkerWeights | None:
    """In a worker's process: let the scheduler's half call this one, and hear of loads that bypass the engine core."""
    if (worker := calling_instance("vllm", "WorkerBase")) is None:
        return None
    parallel = config.parallel_config

    def models() -> list[nn.Module]:
        if not is_tested() or parallel.enable_elastic_ep:  # its workers come and go, and have no store in common
            return []
        draft = config.speculative_config and worker.get_draft_model()
        return [model for model in (worker.get_model(), draft) if model]

    if shares_experts(config) and not parallel.enable_elastic_ep:
        store = dist.distributed_c10d._get_default_store()
        weights = WorkerWeights(models, store, dist.get_rank(), dist.get_world_size())
    else:
        weights = WorkerWeights(models, HashStore(), 0, 1)
    calls = {"hello": hello, "touch": weights.touch, "digest": weights.digest}
    worker.kvtide_call = lambda what: calls[what]()
    _wrap(worker, "execute_dummy_batch", weights.publish)  # other DP ranks wait for it, also if its scheduler is idle
    for model in models() or [worker.get_model()]:
        _wrap(model, "load_weights", lambda *_, **__: weights.loading())
    return weights


@cache
def reserve_staging_memory() -> None:
    """vLLM 0.36 sizes its pool to all of a GPU's memory before it makes the connector. Leave the mover's free."""
    module = import_module("vllm.v1.worker.extensible_kv_cache")
    if measure := getattr(module, "measure_kv_cache_bytes", None):
        vars(module)[measure.__name__] = lambda **sizes: max(0, measure(**sizes) - Staging().device_bytes)


def _combined(parts: list[Key]) -> Key | None:
    return None if UNKNOWN in parts else digest(*parts)


def _wrap(owner: object, name: str, before: Hook, after: Hook | None = None) -> None:
    """Wrap the method if it exists, since an untested vLLM may lack it."""
    if hasattr(owner, name):
        wrap(owner, name, before, after)
