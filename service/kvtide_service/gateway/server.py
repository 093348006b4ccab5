"""The gateway's HTTP server: its socket, its TLS, and its limits on connections."""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from aiohttp import web

from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.gateway import Gateway
from kvtide_service.gateway.handlers import Handlers
from kvtide_service.net.addresses import is_loopback, with_port
from kvtide_service.net.credentials import TLS_IS_OFF, read_ca, read_key_pair
from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

MAX_HEADERS = 100
MAX_LINE_BYTES = 8190  # of the request's first line, and of each header
IDLE_S = 75.0  # for a request's headers to arrive, from the connection's start or from the last answer
STALLED_READER_S = 30  # a client that accepts no byte for this long loses its connection
BACKLOG = 4096


async def serve_http(settings: GatewaySettings, listener: socket.socket) -> None:
    """Serve until cancelled, and then give the open requests `drain_s` to finish."""
    tls = _tls(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a stream takes two, and the default is 1,024
    # Each connection inherits this. The kernel then also finds a client whose machine has gone.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALLED_READER_S))
    logging.getLogger("aiohttp.server").disabled = True  # it logs each malformed request with its bytes, keys included
    async with aclosing(Gateway(settings)) as gateway, probe_server(gateway, settings.metrics_listen):
        app = web.Application()
        app.add_routes(Handlers(gateway).routes(with_metrics=not settings.metrics_listen))
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # a client that hangs up frees its room
            shutdown_timeout=max(settings.drain_s / 2, 0.01),  # aiohttp waits twice, and takes 0 for no limit
            keepalive_timeout=IDLE_S,
            max_headers=MAX_HEADERS,
            max_line_size=MAX_LINE_BYTES,
            max_field_size=MAX_LINE_BYTES,
            auto_decompress=False,
            access_log=None,
        )
        await runner.setup()
        try:
            address = with_port(settings.listen, listener.getsockname()[1])
            await web.SockSite(runner, listener, ssl_context=tls, backlog=BACKLOG).start()
            log.info("OpenAI's API on %s://%s/v1", "https" if tls else "http", address)
            with suppress(ApiError):
                await gateway.check_health()  # loads the tokenizer ahead of the first request, if it can
            await asyncio.Future()
        finally:
            await runner.cleanup()


@asynccontextmanager
async def probe_server(gateway: Gateway, address: str | None) -> AsyncIterator[None]:
    """Serve health and metrics at an address of their own, if there is one, for callers that have no certificate."""
    app = web.Application()
    app.add_routes(Handlers(gateway).probe_routes())
    runner = web.AppRunner(app, shutdown_timeout=0.01, keepalive_timeout=IDLE_S, access_log=None)
    await runner.setup()
    try:
        if address:
            listener = listen_at("--metrics-listen", address)
            await web.SockSite(runner, listener).start()
            log.info("the gateway's metrics are on http://%s", with_port(address, listener.getsockname()[1]))
        yield
    finally:
        await runner.cleanup()


def _tls(settings: GatewaySettings) -> ssl.SSLContext | None:
    if not (settings.tls_cert and settings.tls_key):
        if not is_loopback(settings.listen):
            log.warning(TLS_IS_OFF)
        return None
    read_key_pair(settings.tls_key, settings.tls_cert)  # says what is wrong with them
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert.expanduser(), settings.tls_key.expanduser())
    if settings.tls_client_ca:
        read_ca(settings.tls_client_ca)
        context.load_verify_locations(settings.tls_client_ca.expanduser())
        context.verify_mode = ssl.CERT_REQUIRED
    return context
