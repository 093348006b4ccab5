"""The service's life: start, serve, drain, and leave nothing behind."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvtide.core.footprint import Footprint
from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server
from kvtide_service.addresses import split_address
from kvtide_service.client.errors import error_for
from kvtide_service.cluster import ray_session
from kvtide_service.config import Settings
from kvtide_service.coordinator.hub import Hub
from kvtide_service.coordinator.servicer import Servicer
from kvtide_service.limits import MAX_MESSAGE_BYTES
from kvtide_service.sizing import rank_config, resolve_model, stated_pool_bytes

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
HEALTH_S = 0.1


class Service(NamedTuple):
    address: str
    hub: Hub
    failed: "asyncio.Future[None]"  # ends only if the service cannot go on

    async def drain(self, timeout_s: float) -> None:
        """Take no more requests, and give the open ones this long."""
        self.hub.state, deadline = "draining", time.monotonic() + timeout_s
        entries = self.hub.core.entries.values()
        while time.monotonic() < deadline and any(not (entry.lease_s or entry.pause) for entry in entries):
            await asyncio.sleep(HEALTH_S)


@asynccontextmanager
async def running_service(settings: Settings) -> AsyncIterator[Service]:
    """The whole service, ready for requests. What is cheap to check is checked before anything slow starts."""
    _check_port(settings.listen)
    model = resolve_model(settings)
    layout = model.layout
    if (pool_bytes := stated_pool_bytes(settings, layout)) is not None:
        rank_config(settings, layout, pool_bytes)
    log.info(
        "%s: %s, KV in %s, %s bytes a token, blocks of %d, sequences up to %s, %s",
        *(settings.model, model.dtype, layout.kv_dtype, f"{layout.bytes_per_token:,}"),
        *(layout.block_size, f"{layout.max_seq_len:,}", settings.policy),
    )
    with ray_session(settings.ray_address):
        from kvtide_service.coordinator.fleet import Fleet  # imports Ray, which must be confined first

        hub = Hub(settings, Footprint(layout, settings.draft_tokens))
        async with _grpc_server(hub) as address:
            fleet = Fleet(settings, model, hub, f"{socket.gethostname()}:{split_address(address)[1]}")
            try:
                await fleet.start()
                hub.state = "serving"
                yield Service(address, hub, asyncio.ensure_future(fleet.watch()))
            finally:
                hub.state = "stopping"
                for call in list(hub.calls.values()):
                    hub.cancel(call, error_for(grpc.StatusCode.UNAVAILABLE, "the service has stopped"))
                fleet.stop()


@asynccontextmanager
async def _grpc_server(hub: Hub) -> AsyncIterator[str]:
    server, checker = grpc.aio.server(options=OPTIONS), health.aio.HealthServicer()
    add_CoordinatorServicer_to_server(Servicer(hub), server)  # type: ignore[no-untyped-call]
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = server.add_insecure_port(hub.settings.listen)

    async def report_health() -> None:
        reported = None
        while True:
            if hub.ready != reported:
                reported, states = hub.ready, health_pb2.HealthCheckResponse
                for name in ("", SERVICE):
                    await checker.set(name, states.SERVING if reported else states.NOT_SERVING)
            await asyncio.sleep(HEALTH_S)

    reporter = asyncio.create_task(report_health())
    await server.start()
    try:
        yield f"{hub.settings.listen.rpartition(':')[0]}:{port}"
    finally:
        reporter.cancel()
        await server.stop(grace=0.2)


def _check_port(listen: str) -> None:
    """gRPC would find out too, but later, and would not say why."""
    host, port = split_address(listen)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on {listen}: {cause}. Set --listen to another address.") from None
