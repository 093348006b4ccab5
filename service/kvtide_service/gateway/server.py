"""The gateway's HTTP server: its socket, its TLS, and its limits on connections."""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from aiohttp import web

from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.gateway import Gateway
from kvtide_service.gateway.handlers import Handlers
from kvtide_service.net.addresses import is_loopback, with_port
from kvtide_service.net.credentials import TLS_FILES, TLS_IS_OFF, read_ca, read_key_pair
from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.gateway import GatewaySettings
from kvtide_service.settings.reload import Reloaded

log = logging.getLogger(__name__)

MAX_HEADERS = 100
MAX_LINE_BYTES = 8190  # of the request's first line, and of each header
IDLE_S = 75.0  # for a request's headers to arrive, from the connection's start or from the last answer
STALLED_READER_S = 30  # a client that accepts no byte for this long loses its connection
BACKLOG = 4096


async def serve_http(settings: GatewaySettings, listener: socket.socket) -> None:
    """Serve until cancelled, and then give the open requests `drain_s` to finish."""
    tls, tls_files = _tls(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a stream takes two, and the default is 1,024
    # Each connection inherits this. The kernel then also finds a client whose machine has gone.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALLED_READER_S))
    logging.getLogger("aiohttp.server").disabled = True  # it logs each malformed request with its bytes, keys included
    async with (
        aclosing(Gateway(settings)) as gateway,
        gateway.following_changes(tls_files),
        probe_server(gateway, settings.metrics_listen),
    ):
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


def _tls(settings: GatewaySettings) -> tuple[ssl.SSLContext | None, list[Reloaded[ssl.SSLContext]]]:
    """Return the listener's context, and what to keep reloading for it. Each handshake takes the latest files."""
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert and key):
        if not is_loopback(settings.listen):
            log.warning(TLS_IS_OFF)
        return None, []
    files = Reloaded(TLS_FILES, [cert, key, client_ca], partial(_read_context, cert, key, client_ca))

    def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = files.value

    files.value.sni_callback = use_latest  # OpenSSL also calls it for a client that names no server
    return files.value, [files]


def _read_context(cert: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    read_key_pair(key, cert)  # says what is wrong with them
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert.expanduser(), key.expanduser(), "")
    if client_ca:
        read_ca(client_ca)
        context.load_verify_locations(client_ca.expanduser())
        context.verify_mode = ssl.CERT_REQUIRED
    return context
