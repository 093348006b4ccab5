"""The gRPC methods that look at the cache or act on it."""

import logging
import time
from itertools import pairwise

from grpc import StatusCode

from kvtide.core.coordinator.retention import Range
from kvtide.core.policy.quotas import TOP_PRIORITY
from kvtide.core.protocol.epochs import BY_ADAPTER, BY_MODEL, BY_SALT, EVERYTHING, Scope
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.store import STORE
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.coordinator.api.validation import check_name, salt_in_keys, within
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import DEFAULT_RETAIN_S, MAX_RANGES, MAX_RETAIN_S

log = logging.getLogger(__name__)

MASKS = {"salt": BY_SALT, "adapter": BY_ADAPTER, "model": BY_MODEL, "everything": EVERYTHING}


class CacheMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Lookup(self, request: pb.LookupRequest, caller: Caller) -> pb.LookupResponse:
        rules, directory = self._runtime.rules(request.prompt.model), self._runtime.core.cluster.directory
        matches = {
            key: directory.match(Prefix.whole(hashed.keys, footprint), footprint, exact=True)
            for key, (hashed, footprint) in rules.hashed_for_ranks(caller.tenant, request.prompt).items()
        }
        response = pb.LookupResponse()
        store_tier = self._runtime.core.cluster.store_tier
        for index, rank in sorted(rules.model.ranks.all.items()):
            device, host, disk = rank.cached_tokens(matches[rank.model_key])
            store = matches[rank.model_key].tokens(rank.tier | rank.node.host_tier | rank.node.disk_tier | store_tier)
            cached = pb.CachedTokens(device=device, host=host - device, disk=disk - host, store=store - disk)
            response.hits.add(rank=index, cached=cached)
        return response

    async def Prefetch(self, request: pb.PromptRequest, caller: Caller) -> pb.PrefetchResponse:
        runtime, cache_ops = self._runtime, self._runtime.core.cache_ops
        runtime.check_hosted()
        rules = runtime.rules(request.prompt.model)
        scope, hashed = rules.hashed(caller.tenant, request.prompt)
        if (rank := rules.model.best_hit(hashed.keys)[0]) is None:
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        if rank.node.state.disk.total or runtime.core.cluster.store_tier:
            await runtime.wait_for(cache_ops.stage(scope, hashed.keys, rank))
        task = cache_ops.prefetch(scope, hashed.keys, rank)
        del request, hashed
        if task.skipped:
            cause = "too many of your calls are waiting for this rank. Try again later."
            raise error_for(StatusCode.RESOURCE_EXHAUSTED, cause)
        await self._runtime.wait_for(task, "prefetch")
        if outcome := task.outcomes.get(rank.index):
            return pb.PrefetchResponse(rank=rank.index, device_tokens=outcome.tokens, moved_bytes=outcome.device_bytes)
        raise error_for(StatusCode.UNAVAILABLE, "no rank has answered")

    async def Offload(self, request: pb.PromptRequest, caller: Caller) -> pb.OffloadResponse:
        self._runtime.check_hosted()
        scope, hashed = self._runtime.rules(request.prompt.model).hashed(caller.tenant, request.prompt)
        task = self._runtime.core.cache_ops.offload(scope, hashed.keys)
        del request, hashed
        await self._runtime.wait_for(task, "offload")
        return pb.OffloadResponse(moved_bytes=task.device_bytes, unanswered_ranks=task.unanswered)

    async def Retain(self, request: pb.RetainRequest, caller: Caller) -> pb.RetainResponse:
        within("the number of ranges", len(request.ranges), 1, MAX_RANGES)
        rules = self._runtime.rules(request.prompt.model)
        hashed = list(rules.hashed_for_ranks(caller.tenant, request.prompt).values())
        ranges = sorted(_range(one, len(hashed[0][0].tokens)) for one in request.ranges)
        for first, second in pairwise(ranges):
            if second.start < first.end:
                raise invalid(f"the ranges that start at {first.start:,} and {second.start:,} overlap.")
        retention = self._runtime.core.cache_ops.retention
        for one, footprint in hashed:
            blocks = retention.retain(caller.tenant, one, ranges, footprint.block_size, time.monotonic())
            if isinstance(blocks, str):
                raise error_for(StatusCode.RESOURCE_EXHAUSTED, blocks)
            response = pb.RetainResponse(blocks=blocks)
        self._runtime.request_log.controlled("retain")
        self._runtime.poll_soon()
        return response

    async def Invalidate(self, request: pb.InvalidateRequest, caller: Caller) -> pb.InvalidateResponse:
        runtime, what = self._runtime, request.WhichOneof("what")
        if what is None or (what == "everything" and not request.everything):
            raise invalid("set one of salt, adapter, model and everything.")
        runtime.check_serving()
        check_name("adapter", request.adapter)
        scope = Scope(caller.tenant, salt_in_keys(runtime.core, caller.tenant, request.salt), request.adapter)
        if what in ("model", "everything") and caller.tenant != OPERATOR:
            raise error_for(StatusCode.PERMISSION_DENIED, "to invalidate a whole model needs the operator's token.")
        if what == "model":
            if not request.model:
                raise error_for(StatusCode.NOT_FOUND, "model is empty. Describe gives its name.")
            rules = runtime.rules(request.model)
            scope = rules.scope(caller.tenant, pb.Prompt())
            log.info("the operator has invalidated the cache of %r", rules.model.name)
        elif what == "everything":
            log.info("the operator has invalidated the whole cache")
        task = runtime.core.cache_ops.invalidate(scope, MASKS[what], time.monotonic())
        await self._runtime.wait_for(task, "invalidate")
        if (store := runtime.core.store) and not (STORE in task.outcomes and task.outcomes[STORE].recorded):
            cause = f"the store has not recorded the invalidation: {store.epochs.failure or 'it is slow'}. Try again."
            raise error_for(StatusCode.UNAVAILABLE, cause)
        if not task.recorded:
            cause = "a host tier has not recorded the invalidation, so it holds only until a restart. Try again."
            raise error_for(StatusCode.UNAVAILABLE, cause)
        freed = {"device_bytes": task.device_bytes, "host_bytes": task.host_bytes, "disk_bytes": task.disk_bytes}
        return pb.InvalidateResponse(**freed, unanswered_ranks=task.unanswered)


def _range(message: pb.RetainRequest.Range, tokens: int) -> Range:
    within("a range's end", end := message.end or tokens, 1, tokens)
    within("a range's start", message.start, 0, end - 1)
    within("priority", message.priority, 0, TOP_PRIORITY)
    within("duration_s", message.duration_s, 0, MAX_RETAIN_S)
    return Range(message.start, end, message.priority, message.duration_s or DEFAULT_RETAIN_S)
