"""The picker's gRPC server: Envoy's ext_proc, and gRPC's health check."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from kvtide.errors import InputError
from kvtide_proto import ext_proc_pb2 as envoy
from kvtide_service.gateway.bodies import MAX_BODY_BYTES
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.gateway import Gateway
from kvtide_service.gateway.picker.exchange import Exchange
from kvtide_service.gateway.server import probe_server
from kvtide_service.net.addresses import with_port
from kvtide_service.net.credentials import grpc_server_tls
from kvtide_service.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

PROCESSOR = "envoy.service.ext_proc.v3.ExternalProcessor"
LIVENESS = "liveness"  # the service that the Inference Extension's liveness probe asks for
MAX_PENDING_CALLS = 65536  # as deploy/envoy.yaml allows. By default gRPC cancels part of any burst of more than 1,000
OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_BODY_BYTES + (1 << 20)),
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
]


async def serve_picker(settings: GatewaySettings) -> None:
    """Serve until cancelled, and then give the open requests `drain_s` to finish."""
    tls, tls_files = grpc_server_tls(settings.listen, settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    async with (
        aclosing(Gateway(settings)) as gateway,
        gateway.following_changes(tls_files),
        probe_server(gateway, settings.metrics_listen),
    ):
        server = grpc.aio.server(handlers=_handlers(gateway), options=OPTIONS)
        try:
            port = server.add_secure_port(settings.listen, tls) if tls else server.add_insecure_port(settings.listen)
        except RuntimeError:
            raise InputError(f"cannot listen on {settings.listen}. Set --listen to another address.") from None
        await server.start()
        try:
            log.info("the endpoint picker is on %s", with_port(settings.listen, port))
            await _is_healthy(gateway)  # loads the tokenizer ahead of the first request, if it can
            await asyncio.Future()
        finally:
            await server.stop(settings.drain_s)


def _handlers(gateway: Gateway) -> list[grpc.GenericRpcHandler]:
    async def process(parts: AsyncIterator[envoy.ProcessingRequest], call: Any) -> None:
        if first := await anext(parts, None):
            await Exchange(gateway, parts, call.write).run(first)

    async def check(request: HealthCheckRequest, call: Any) -> HealthCheckResponse:
        is_serving = request.service == LIVENESS or await _is_healthy(gateway)  # a restart would bring no engine
        return HealthCheckResponse(status="SERVING" if is_serving else "NOT_SERVING")

    processor: Any = grpc.stream_stream_rpc_method_handler(
        process, envoy.ProcessingRequest.FromString, envoy.ProcessingResponse.SerializeToString
    )
    health: Any = grpc.unary_unary_rpc_method_handler(
        check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
    )
    return [
        grpc.method_handlers_generic_handler(PROCESSOR, {"Process": processor}),
        grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": health}),
    ]


async def _is_healthy(gateway: Gateway) -> bool:
    with suppress(ApiError):
        await gateway.check_health()
        return True
    return False
