"""The gRPC methods that describe the service or change it."""

import logging
from collections.abc import Collection
from contextlib import aclosing

from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.describe import description_of
from kvtide_service.coordinator.api.status import status_of
from kvtide_service.coordinator.observe.publishers import watch
from kvtide_service.coordinator.runtime import Runtime

log = logging.getLogger(__name__)

NO_DRAIN_IN_GROUP = (
    "under --expert-parallel every rank needs all the others, so no node can be drained. "
    "Add a spare node and then stop this one: the group restarts with the spare, and keeps its requests."
)


class AdminMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Describe(self, request: pb.DescribeRequest, caller: Caller) -> pb.Description:
        return description_of(self._runtime, self._runtime.model_named(request.model), caller.tenant)

    async def ListModels(self, request: pb.Empty, caller: Caller) -> pb.ModelList:
        models = sorted(self._runtime.core.models, key=lambda model: model.name)
        return pb.ModelList(models=[description_of(self._runtime, model, caller.tenant) for model in models])

    async def Status(self, request: pb.Empty, caller: Caller) -> pb.StatusResponse:
        return status_of(self._runtime)

    async def SetBudget(self, request: pb.SetBudgetRequest, caller: Caller) -> pb.StatusResponse:
        if not request.HasField("bytes"):
            raise invalid("bytes is not set. To empty the host tier, set it to 0.")
        self._runtime.check_serving()
        budgets = self._runtime.budgets
        only = request.node and _node_named(request.node, budgets)
        self._runtime.overrides.set_host_size(request.bytes, only)
        for name in [only] if only else budgets:
            (node := budgets[name]).set(request.bytes)
            log.info("node %s, as the operator has set it: %s", name[:8], node.budget.explain())
        await self._runtime.overrides.save()
        return status_of(self._runtime)

    async def Drain(self, request: pb.DrainRequest, caller: Caller) -> pb.StatusResponse:
        runtime = self._runtime
        runtime.check_serving()
        if runtime.settings.expert_parallel:
            raise error_for(StatusCode.FAILED_PRECONDITION, NO_DRAIN_IN_GROUP)
        node = _node_named(request.node, {*runtime.budgets, *runtime.drains})
        others = {rank.node.name for rank in runtime.core.cluster.ranks.values()} - {node, *runtime.drains}
        if not (request.undo or others):
            raise error_for(StatusCode.FAILED_PRECONDITION, "no other node has a rank. Add one, or stop the service.")
        for model in runtime.core.models:
            nodes = {rank.node.name for rank in model.ranks.all.values()}
            if not request.undo and node in nodes and others.isdisjoint(nodes):
                cause = f"no other node has a rank of {model.name[:256]!r}. Add one, or stop its engines."
                raise error_for(StatusCode.FAILED_PRECONDITION, cause)
        log.info("the operator %s node %s", "has undone the drain of" if request.undo else "drains", node[:8])
        runtime.drain(node, undo=request.undo)
        await runtime.overrides.save()
        return status_of(runtime)

    async def Watch(self, request: pb.Empty, caller: Caller) -> None:
        if self._runtime.events is None:
            raise error_for(StatusCode.FAILED_PRECONDITION, "KV events are off. Start the service with --events.")
        async with aclosing(watch(self._runtime.events)) as batches:
            async for batch in batches:
                await caller.write(batch)


def _node_named(start: str, nodes: Collection[str]) -> str:
    if len(named := [node for node in nodes if start and node.startswith(start)]) != 1:
        which = "several nodes' ids begin" if named else "no node's id begins"
        known = ", ".join(sorted(node[:8] for node in nodes))
        raise error_for(StatusCode.NOT_FOUND, f"{which} with {start[:64]!r}. The nodes are {known}.")
    return named[0]
