"""How a client reaches the service, and proves who it is."""

from pathlib import Path
from typing import Any, TypedDict, Unpack

import grpc

from kvtide.errors import InputError
from kvtide_service.limits import MAX_MESSAGE_BYTES
from kvtide_service.net.addresses import is_loopback
from kvtide_service.net.credentials import check_token, read_ca, read_key_pair

RECONNECT_S = 60.0
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A window that does not grow: a reader that falls behind gets fewer, larger messages, and not a backlog.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
    ("grpc.keepalive_time_ms", 15_000),  # with the next two, finds a service whose machine has gone
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Access(TypedDict, total=False):
    """The optional arguments of `Client` and `AsyncClient`."""

    token: str | None
    tls_ca: Path | str | None  # a PEM file: trust this CA, in place of the public ones
    tls_cert: Path | str | None  # PEM files, for mutual TLS
    tls_key: Path | str | None
    allow_plaintext: bool  # send the token beyond loopback without TLS
    reconnect_s: float  # for how long open requests wait for a service that has gone, to be sent again. 60 by default


class Target:
    """TLS is on if a file for it is given, and whenever a token would otherwise leave the machine in clear text."""

    def __init__(self, address: str, **access: Unpack[Access]) -> None:
        if unknown := access.keys() - Access.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Access.__annotations__)}")
        token, ca, cert, key = access.get("token"), access.get("tls_ca"), access.get("tls_cert"), access.get("tls_key")
        if bool(cert) != bool(key):
            raise InputError("mutual TLS needs both a certificate and its key.")
        if token is not None:
            check_token(token := token.strip(), "the token")
        self.reconnect_s = access.get("reconnect_s", RECONNECT_S)
        self._address, self._tls = address, None
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        if ca or cert or (token and not (is_loopback(address) or access.get("allow_plaintext"))):
            pair = read_key_pair(key, cert) if key and cert else ()
            self._tls = grpc.ssl_channel_credentials(read_ca(ca) if ca else None, *pair)

    def channel(self, api: Any) -> Any:
        """`api` is grpc or grpc.aio."""
        # gRPC would take even loopback, where a token needs no TLS, through https_proxy.
        options = [*OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(self._address)))]
        if self._tls:
            return api.secure_channel(self._address, self._tls, options)
        return api.insecure_channel(self._address, options)
