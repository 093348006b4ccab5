"""Starts the service, serves, drains, and cleans up."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.cluster import ray_session
from kvtide_service.coordinator.api.admin import AdminMethods
from kvtide_service.coordinator.api.auth import Authorizer
from kvtide_service.coordinator.api.cache import CacheMethods
from kvtide_service.coordinator.api.export import ExportMethods
from kvtide_service.coordinator.api.leases import LeaseMethods
from kvtide_service.coordinator.api.records import RecordMethods
from kvtide_service.coordinator.api.requests import RequestMethods
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.coordinator.config_file import ConfigFile
from kvtide_service.coordinator.observe.health import Health, HttpProbes
from kvtide_service.coordinator.observe.publishers import publishing
from kvtide_service.coordinator.observe.readers import reading_records
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.coordinator.store_sync import syncing
from kvtide_service.limits import DEFAULT_LEASE_S, MAX_CALLS_PER_TENANT, MAX_CONNECTIONS, message_bytes
from kvtide_service.net.addresses import split_address, with_port
from kvtide_service.net.credentials import grpc_server_tls
from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.config import Settings
from kvtide_service.settings.reload import Reloaded, reloading
from kvtide_service.settings.sizing import Model, rank_config, resolve_model, stated_pool_bytes
from kvtide_service.vllm_engine.layout import vllm_model

log = logging.getLogger(__name__)

WIND_UP_S = 2.0
ENGINE_CONTEXT = 1 << 20  # the tokens for which gRPC's messages are sized, before any engine has called
OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
    "grpc.max_concurrent_streams": MAX_CALLS_PER_TENANT,
    # By default gRPC cancels part of any burst of more than 1,000 calls, before --max-queue is applied.
    "grpc.server.max_pending_requests": MAX_CALLS_PER_TENANT,
    "grpc.server.max_pending_requests_hard_limit": MAX_CALLS_PER_TENANT,
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.max_connection_idle_ms": 300_000,
    "grpc.http2.min_ping_interval_without_data_ms": 10_000,  # our clients ping while a request waits
    # A client that is frozen, or whose machine has gone, loses its requests within the term of a lease.
    "grpc.keepalive_time_ms": int(DEFAULT_LEASE_S * 300),
    "grpc.keepalive_timeout_ms": int(DEFAULT_LEASE_S * 600),
    "grpc.http2.ping_timeout_ms": int(DEFAULT_LEASE_S * 600),
    "grpc.http2.max_pings_without_data": 0,
}
DRAIN_POLL_S = 0.1
YOUNG_OBJECTS = 10_000  # between collections. With Python's 700, each walks the objects of calls that are about to end


class Service(NamedTuple):
    address: str
    runtime: Runtime
    failed: "asyncio.Future[None]"  # ends only if the service cannot go on
    gateway_address: str  # with --gateway-listen, where that gateway calls: on loopback, and with no TLS

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and wait up to this long for open requests and for writes to the disks and the store."""
        self.runtime.state, deadline = "draining", time.monotonic() + timeout_s
        while time.monotonic() < deadline and self._has_work() and not self.failed.done():
            await asyncio.sleep(DRAIN_POLL_S)

    def _has_work(self) -> bool:
        core = self.runtime.core
        tiers = [rank.state.device for rank in core.cluster.ranks.values()]
        tiers += [node.state.host for node in core.cluster.nodes.values()]
        writing = (self.runtime.settings.disk_path or core.store) and any(tier.in_flight for tier in tiers)
        if core.store and core.store.unwritten_pages:
            return True
        return bool(writing) or any(not (entry.lease_ttl_s or entry.pause) for entry in core.entries())


@asynccontextmanager
async def running_service(settings: Settings, config: ConfigFile) -> AsyncIterator[Service]:
    """The whole service, ready for requests. What is cheap to check is checked before anything slow starts."""
    tenants = Reloaded("tokens", [settings.tokens_file], partial(Tenants, settings.tokens_file))
    tls, tls_files = grpc_server_tls(settings.listen, settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    listen_at("--listen", settings.listen).close()  # gRPC would find out too, but later, and would not say why
    model = _hosted_model(settings) if settings.hosts_engine else None
    runtime = Runtime(settings, tenants.value.weights)
    runtime.files = [tenants, *tls_files, config.settings]
    authorizer = Authorizer(tenants.value, runtime.request_log)

    def set_tenants(new: Tenants) -> None:
        authorizer.set_tenants(new)
        runtime.set_weights(new.weights)

    tenants.on_change = set_tenants
    if model:
        runtime.serve(model)
        settings = settings.model_copy(update={"model": runtime.model_path})
    with ExitStack() as stack:
        stack.enter_context(reading_records(runtime))
        if settings.metrics_listen:
            listener = listen_at("--metrics-listen", settings.metrics_listen)
            log.info("metrics on http://%s/metrics", with_port(settings.metrics_listen, listener.getsockname()[1]))
            stack.enter_context(HttpProbes(runtime).serving(listener))

        def publish() -> None:
            if runtime.events and (settings.events_listen or settings.events_connect):
                stack.enter_context(publishing(runtime, runtime.events))

        async def start() -> None:
            await fleet.start()
            gc.freeze()  # or each full collection would walk torch and transformers, and hold up every stream
            gc.set_threshold(YOUNG_OBJECTS)
            runtime.state = "serving" if runtime.state == "starting" else runtime.state

        async def run() -> None:
            """Behind connectors the service answers at once, since its nodes may come much later."""
            if not model:
                log.info("engines may connect at socket %r", settings.socket)
                await start()
                publish()
            await fleet.watch()

        if model:
            publish()
        session = stack.enter_context(ray_session(settings.ray_address))
        from kvtide_service.coordinator.cluster.fleet import Fleet  # imports Ray, which must be confined first

        async with (
            syncing(runtime),
            _grpc_server(runtime, authorizer, tls) as (address, for_gateway),
            reloading(runtime.files),
        ):
            name = f"{socket.gethostname()}:{split_address(address)[1]}"
            fleet = Fleet(settings, model, runtime, name, lambda: config.settings.value.nodes)
            watching = None
            try:
                if model:
                    await session.guard(start())
                watching = asyncio.ensure_future(session.guard(run()))
                yield Service(address, runtime, watching, for_gateway)
            finally:
                gc.unfreeze()  # Triton reports whatever of its own is never collected as a leak
                runtime.state = "stopping"
                runtime.abort_for_retry(runtime.calls.by_handle.values(), "the service has stopped")
                if watching:
                    watching.cancel()
                await (fleet.abandon() if session.failed or config.keeps_actors else fleet.stop())


@asynccontextmanager
async def _grpc_server(
    runtime: Runtime, authorizer: Authorizer, tls: grpc.ServerCredentials | None
) -> AsyncIterator[tuple[str, str]]:
    services = [module.DESCRIPTOR.services_by_name.values()[0] for module in (pb, health_pb2, reflection_pb2)]
    names = [service.full_name for service in services]
    kinds = RequestMethods, LeaseMethods, RecordMethods, CacheMethods, ExportMethods, AdminMethods
    ours: list[object] = [kind(runtime) for kind in kinds]
    servicers: list[list[object]] = [ours, [Health(runtime)], [reflection.aio.ReflectionServicer(names)]]
    handlers = [authorizer.guard(service, *some) for service, some in zip(services, servicers, strict=True)]
    longest = max((model.footprint.layout.max_seq_len for model in runtime.core.models), default=ENGINE_CONTEXT)
    options = OPTIONS | {"grpc.max_receive_message_length": message_bytes(longest)}
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    address = runtime.settings.listen
    port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    for_gateway = ""
    if runtime.settings.gateway_listen:  # it knows neither the certificate's CA nor the name in it
        for_gateway = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield with_port(address, port), for_gateway
    finally:
        await server.stop(grace=0.2)
        # gRPC prints a traceback for each call whose task is still winding up when the loop closes.
        if winding_up := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(winding_up, timeout=WIND_UP_S)


def _hosted_model(settings: Settings) -> Model:
    model = resolve_model(settings)
    if settings.engine == "vllm":
        model = vllm_model(settings, model)
    layout = model.layout
    if (pool_bytes := stated_pool_bytes(settings, layout)) is not None:
        rank_config(settings, layout, pool_bytes)
    log.info(
        "%s: %s, KV in %s, %s bytes a token, blocks of %d, sequences up to %s, %s",
        *(settings.model, model.dtype, layout.kv_dtype, f"{layout.bytes_per_token:,}"),
        *(layout.block_size, f"{layout.max_seq_len:,}", settings.policy),
    )
    return model
