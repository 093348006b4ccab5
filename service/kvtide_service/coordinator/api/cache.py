"""The gRPC methods that look at the cache or act on it."""

import logging
import time
from itertools import pairwise

from grpc import StatusCode

from kvtide.core.coordinator.retention import Range
from kvtide.core.pages.keys import Key
from kvtide.core.policy.quotas import TOP_PRIORITY
from kvtide.core.protocol.epochs import BY_ADAPTER, BY_MODEL, BY_SALT
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.coordinator.api.validation import within
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import DEFAULT_RETAIN_S, MAX_RANGES, MAX_RETAIN_S

log = logging.getLogger(__name__)

MASKS = {"salt": BY_SALT, "adapter": BY_ADAPTER, "model": BY_MODEL}


class CacheMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Lookup(self, request: pb.LookupRequest, caller: Caller) -> pb.LookupResponse:
        model, directory, response = self._runtime.model, self._runtime.core.cluster.directory, pb.LookupResponse()
        hashed = self._hashed_for_ranks(request.prompt, caller)
        matches = {
            key: directory.match(Prefix.whole(one.keys, model.footprint), model.footprint, exact=True)
            for key, one in hashed.items()
        }
        for index, rank in sorted(model.ranks.all.items()):
            device, host, disk = rank.cached_tokens(matches[rank.model_key])
            response.hits.add(rank=index, cached=pb.CachedTokens(device=device, host=host - device, disk=disk - host))
        return response

    async def Prefetch(self, request: pb.PromptRequest, caller: Caller) -> pb.PrefetchResponse:
        runtime, cache_ops = self._runtime, self._runtime.core.cache_ops
        runtime.check_hosted()
        scope, hashed = runtime.rules.hashed(caller.tenant, request.prompt)
        if (rank := runtime.model.best_hit(hashed.keys)[0]) is None:
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        if rank.node.state.disk.total:
            await runtime.wait_for(cache_ops.stage(scope, hashed.keys, rank))
        task = cache_ops.prefetch(scope, hashed.keys, rank)
        del request, hashed
        if task.skipped:
            cause = "the rank has too many of your calls to do. Try again later."
            raise error_for(StatusCode.RESOURCE_EXHAUSTED, cause)
        await self._runtime.wait_for(task, "prefetch")
        if outcome := task.outcomes.get(rank.index):
            return pb.PrefetchResponse(rank=rank.index, device_tokens=outcome.tokens, moved_bytes=outcome.device_bytes)
        raise error_for(StatusCode.UNAVAILABLE, "no rank has answered")

    async def Offload(self, request: pb.PromptRequest, caller: Caller) -> pb.OffloadResponse:
        self._runtime.check_hosted()
        scope, hashed = self._runtime.rules.hashed(caller.tenant, request.prompt)
        task = self._runtime.core.cache_ops.offload(scope, hashed.keys)
        del request, hashed
        await self._runtime.wait_for(task, "offload")
        return pb.OffloadResponse(moved_bytes=task.device_bytes, unanswered_ranks=task.unanswered)

    async def Retain(self, request: pb.RetainRequest, caller: Caller) -> pb.RetainResponse:
        within("the number of ranges", len(request.ranges), 1, MAX_RANGES)
        hashed = list(self._hashed_for_ranks(request.prompt, caller).values())
        ranges = sorted(_range(one, len(hashed[0].tokens)) for one in request.ranges)
        for first, second in pairwise(ranges):
            if second.start < first.end:
                raise invalid(f"the ranges that start at {first.start:,} and {second.start:,} overlap.")
        retention, block_size = self._runtime.core.cache_ops.retention, self._runtime.model.footprint.block_size
        for one in hashed:
            blocks = retention.retain(caller.tenant, one, ranges, block_size, time.monotonic())
            if isinstance(blocks, str):
                raise error_for(StatusCode.RESOURCE_EXHAUSTED, blocks)
            response = pb.RetainResponse(blocks=blocks)
        self._runtime.request_log.controlled("retain")
        self._runtime.poll_soon()
        return response

    async def Invalidate(self, request: pb.InvalidateRequest, caller: Caller) -> pb.InvalidateResponse:
        runtime, what = self._runtime, request.WhichOneof("what")
        if what is None:
            raise invalid("set one of salt, adapter and model.")
        scope = runtime.rules.scope(caller.tenant, request)
        if what == "model":
            if caller.tenant != OPERATOR:
                raise error_for(StatusCode.PERMISSION_DENIED, "to invalidate by model needs the operator's token.")
            if request.model not in (runtime.model.name, runtime.model_path or None):
                raise error_for(StatusCode.NOT_FOUND, "the service runs another model. Describe gives its name.")
            log.info("the operator has invalidated the whole cache")
        task = runtime.core.cache_ops.invalidate(scope, MASKS[what], time.monotonic())
        await self._runtime.wait_for(task, "invalidate")
        if not task.recorded:
            cause = "a host tier has not recorded the invalidation, so it holds only until a restart. Try again."
            raise error_for(StatusCode.UNAVAILABLE, cause)
        freed = {"device_bytes": task.device_bytes, "host_bytes": task.host_bytes, "disk_bytes": task.disk_bytes}
        return pb.InvalidateResponse(**freed, unanswered_ranks=task.unanswered)

    def _hashed_for_ranks(self, prompt: pb.Prompt, caller: Caller) -> dict[Key | None, Request]:
        """Hash a prompt for each `RankView.model_key`. Those differ while ranks are updated one after the other."""
        rules = self._runtime.rules
        models = {rank.model_key for rank in self._runtime.core.cluster.ranks.values()} or {None}
        scope = rules.scope(caller.tenant, prompt)
        return {model: rules.request(0, scope._replace(model=model or scope.model), prompt, 1) for model in models}


def _range(message: pb.RetainRequest.Range, tokens: int) -> Range:
    within("a range's end", end := message.end or tokens, 1, tokens)
    within("a range's start", message.start, 0, end - 1)
    within("priority", message.priority, 0, TOP_PRIORITY)
    within("duration_s", message.duration_s, 0, MAX_RETAIN_S)
    return Range(message.start, end, message.priority, message.duration_s or DEFAULT_RETAIN_S)
