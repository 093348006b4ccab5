"""All that the backend knows of SGLang's private structure.

SGLang gives a storage backend no access to the model, and does not tell it of an update. So the backend finds the
scheduler that is creating it, and wraps a few of its methods.
"""

import re
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import msgspec  # type: ignore[import-not-found]  # SGLang installs it
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_server_args
from torch import nn

from kvtide_service.connectors.introspect import calling_instance, wrap
from kvtide_service.connectors.sglang.requests import EngineRequest, Snapshot

TESTED_VERSIONS = ("0.5.23", "1.0.1")

# Names of the scheduler's messages. A LOAD writes weights. A SIGN is any message after which they may have changed.
LOAD = re.compile(r"(UpdateWeights?From\w+|\w+WeightUpdate)ReqInput")
SIGN = re.compile(
    rf"{LOAD.pattern}|(UpdateWeight\w*|FlushCache|ContinueGeneration|ResumeMemoryOccupation|CheckWeights|Rpc)ReqInput"
)
CONTINUE = "ContinueGenerationReqInput"

DRAIN_POLLS, DRAIN_POLL_S = 5000, 0.002  # a count and no deadline, since all workers must poll equally often


def given_settings() -> Iterator[tuple[str, object]]:
    """Yield the server's arguments that are not at their defaults, each as `namespace.name`."""
    arguments = get_server_args()
    namespaces = namespace_of(type(arguments))
    for field in msgspec.structs.fields(arguments):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if (value := getattr(arguments, field.name)) != default:
            yield f"{namespaces.get(field.name, '')}.{field.name}", value


class Limits(NamedTuple):
    max_seq_len: int
    vocab_size: int
    pool_tokens: int
    max_batch_size: int
    dp_rank: int


class Scheduler:
    """SGLang's scheduler in this process. Only its own thread calls this.

    With an untested version, only `starting`, `watch`, `untracked_because` and `wrap_messages` may be used.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @classmethod
    def calling(cls) -> Self | None:
        """Return the scheduler that is up the call stack, if there is one."""
        scheduler = calling_instance("sglang", "Scheduler")
        return None if scheduler is None else cls(scheduler)

    @property
    def starting(self) -> bool:
        """False if the backend is being attached to a running server."""
        return not hasattr(self._scheduler, "_request_dispatcher")

    @property
    def watch(self) -> Any:
        """Kept on the scheduler, since it outlives a backend that is detached."""
        return getattr(self._scheduler, "kvtide_watch", None)

    @watch.setter
    def watch(self, watch: object) -> None:
        self._scheduler.kvtide_watch = watch

    def untracked_because(self) -> str:
        """Return why kvtide cannot follow updates of the weights, or "" if it can."""
        if version("sglang").partition("+")[0] not in TESTED_VERSIONS:
            return f"it is tested with SGLang {' and '.join(TESTED_VERSIONS)}, and this is {version('sglang')}"
        if self._scheduler.server_args.disaggregation_decode_enable_offload_kvcache:
            return "a flush does not reach the KV that a decode server offloads"
        if get_exec().moe.elastic_ep_backend:
            return "the workers of elastic expert parallelism come and go"
        return ""

    def wrap_messages(self, handle: Callable[[str, Callable[[], object]], object]) -> None:
        """`handle` is given the name of each message's type, and a function that has SGLang act on the message."""
        scheduler = self._scheduler

        def install() -> None:
            if dispatch := getattr(scheduler, "_request_dispatcher", None):
                scheduler._request_dispatcher = lambda sent: handle(_name_of(sent), lambda: dispatch(sent))

        if not self.starting:
            install()
        elif hasattr(scheduler, "init_request_dispatcher"):
            wrap(scheduler, "init_request_dispatcher", after=install)

    def wrap_cache(self, namespace: Callable[[], str], flushed: Callable[[], None]) -> None:
        """`namespace` is called for each new request, which then hits only the KV of requests with the same one."""
        scheduler = self._scheduler

        def name(request: Any) -> None:
            if suffix := namespace():
                request.extra_key = f"{request.extra_key or ''}|{suffix}"

        def install() -> None:
            wrap(scheduler, "_maybe_namespace_elastic_radix_cache", after=name)
            wrap(scheduler.tree_cache, "reset", after=flushed)

        self._once_started(install)

    def wrap_loop(self, observe: Callable[[Snapshot, list[EngineRequest]], None]) -> Callable[[], None]:
        """`observe` is called before each step, with the requests that are new, until the result is called."""
        scheduler = self._scheduler
        arrivals: list[EngineRequest] = []
        flushes = 0
        stopped = False

        def queued(request: Any, is_retracted: bool = False) -> None:
            if not (is_retracted or stopped):
                arrivals.append(EngineRequest(request))

        def flushed() -> None:
            nonlocal flushes
            flushes += 1

        def before_step(*_: object) -> None:
            if not stopped:
                observe(self._snapshot(flushes), arrivals)
                arrivals.clear()

        def stop() -> None:
            nonlocal stopped
            stopped = True

        wrap(scheduler, "_add_request_to_queue", after=queued)
        wrap(scheduler, "process_input_requests", after=before_step)
        self._once_started(lambda: wrap(scheduler.tree_cache, "reset", after=flushed))
        return stop

    @property
    def is_first_worker(self) -> bool:
        """Whether this worker reports to kvtide for its DP rank."""
        parallel = get_parallel()
        return not (parallel.pp_rank or parallel.attn_tp_rank or parallel.attn_cp_rank)

    @property
    def is_disaggregated(self) -> bool:
        return bool(get_disagg().disaggregation_mode != "null")

    @property
    def limits(self) -> Limits:
        scheduler, model = self._scheduler, self._scheduler.model_config
        sizes = scheduler.max_total_num_tokens, scheduler.max_running_requests
        return Limits(model.context_len, model.vocab_size, *sizes, get_parallel().dp_rank or 0)

    def models(self) -> Iterator[nn.Module]:
        """This worker's shards of the model and of any draft model."""
        return (runner.model for runner in self._runners())

    def configs(self) -> list[dict[str, Any]]:
        return [runner.model_config.hf_config.to_dict() for runner in self._runners()]

    @property
    def steps(self) -> int:
        return int(getattr(self._scheduler, "forward_ct", 0))

    @property
    def paused(self) -> bool:
        state = getattr(self._scheduler, "pause_state", None)  # from 1.0
        return bool(state.paused if state else self._scheduler._engine_paused)

    @property
    def has_whole_weights(self) -> bool:
        """False amid an update that comes in parts, and while memory is released."""
        updater = self._scheduler.weight_updater
        return updater._session is None and updater.offload_tags.isdisjoint(("weights", "kv_cache"))

    @property
    def pipelined(self) -> bool:
        """Whether it is one of several stages. Those are idle at different times, so none may flush by itself."""
        return bool(get_parallel().pp_size > 1)

    @property
    def in_lockstep(self) -> bool:
        """Whether all workers handle a message at the same time, so that one may wait for the others."""
        return not (self.pipelined or get_parallel().enable_dp_attention_local_control_broadcast)

    def finish_transfers(self) -> None:
        """Wait for HiCache's copies between its tiers. SGLang refuses to flush while any is under way."""
        tree = self._scheduler.tree_cache
        for _ in range(DRAIN_POLLS):
            tree.check_hicache_events()
            for request in list(tree.ongoing_prefetch):
                tree.check_prefetch_progress(request)
            ongoing = tree.ongoing_write_through, tree.ongoing_load_back, tree.ongoing_prefetch, tree.ongoing_backup
            if not any(ongoing):
                return
            time.sleep(DRAIN_POLL_S)

    def retract_requests(self) -> None:
        """While it is paused: free the KV of the running requests, which compute it again when they go on."""
        from sglang.srt.managers.io_struct import PauseGenerationReqInput

        self._scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))

    def flush_if_idle(self) -> None:
        if self._scheduler.is_fully_idle(ignore_waiting=self.paused):
            self._scheduler.flush_cache(empty_cache=False)

    def forget_derived(self) -> None:
        """Drop what a flush leaves of the old weights: encoded images, and the record of which pages are stored."""
        self._scheduler.tree_cache.storage_existence_cache.clear()
        embeddings = getattr(sys.modules.get("sglang.srt.managers.mm_schedule"), "embedding_cache", None)
        if embeddings is not None:
            embeddings.clear()

    def _once_started(self, install: Callable[[], None]) -> None:
        if self.starting:
            wrap(self._scheduler, "init_request_dispatcher", after=install)
        else:
            install()

    def _snapshot(self, flushes: int) -> Snapshot:
        scheduler = self._scheduler
        batches = [scheduler.running_batch, scheduler.last_batch]
        batches += [*getattr(scheduler, "running_mbs", ()), *getattr(scheduler, "mbs", ())]  # of a pipeline
        requests = [*scheduler.waiting_queue, scheduler.chunked_req]
        for batch in batches:
            requests += () if batch is None else batch.reqs
        cached = scheduler.tree_cache.evictable_size()
        held = scheduler.max_total_num_tokens - scheduler.token_to_kv_pool_allocator.available_size() - cached
        paused = self.paused or not self.has_whole_weights
        return Snapshot(requests, max(0, held), cached, self.steps, flushes, paused)

    def _runners(self) -> list[Any]:
        workers = filter(None, (self._scheduler.tp_worker, self._scheduler.draft_worker))
        return [runner for worker in workers for _, runner in worker.weight_update_runners()]


def _name_of(message: object) -> str:
    """Return a message's type name, or "" for a pipeline's probe, since all workers must see the same signs."""
    return "" if getattr(message, "pp_probe", False) else type(message).__name__
