"""A client's gRPC channel, with its TLS settings and its token."""

from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack
from weakref import WeakValueDictionary

import grpc

from kvtide.errors import InputError
from kvtide_service.limits import MAX_MESSAGE_BYTES
from kvtide_service.net.addresses import is_loopback
from kvtide_service.net.credentials import check_token, read_ca, read_key_pair, read_token
from kvtide_service.settings.reload import Reloaded

File = Path | None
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
    token_file: Path | str | None  # in place of `token`. The client follows it as it changes, like the TLS files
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
        token, file = access.get("token"), _absolute(access.get("token_file"))
        ca, cert, key = map(_absolute, (access.get("tls_ca"), access.get("tls_cert"), access.get("tls_key")))
        if bool(cert) != bool(key):
            raise InputError("mutual TLS needs both a certificate and its key.")
        if token is not None:
            check_token(token := token.strip(), "the token")
        if file:
            if token:
                raise InputError("give a client either `token` or `token_file`.")
            self._metadata = Reloaded("client's token", [file], lambda: _bearer(read_token(file)))
        else:
            self._metadata = Reloaded("client's token", [], partial(_bearer, token))
        self.reconnect_s = access.get("reconnect_s", RECONNECT_S)
        self._address = address
        is_exposed = self.metadata and not (is_loopback(address) or access.get("allow_plaintext"))
        self.tls = _shared_tls(ca, cert, key) if ca or cert or is_exposed else None
        self._channel_tls: grpc.ChannelCredentials | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return self._metadata.current

    @property
    def needs_new_channel(self) -> bool:
        """Whether the TLS files have changed since the last `channel`. A channel cannot take others."""
        return bool(self.tls and self._channel_tls and self.tls.current is not self._channel_tls)

    def channel(self, api: Any) -> Any:
        """`api` is grpc or grpc.aio."""
        # gRPC would take even loopback, where a token needs no TLS, through https_proxy.
        options = [*OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(self._address)))]
        if self.tls:
            self._channel_tls = self.tls.value
            return api.secure_channel(self._address, self._channel_tls, options)
        return api.insecure_channel(self._address, options)


_tls_by_files: WeakValueDictionary[tuple[File, File, File], Reloaded[grpc.ChannelCredentials]] = WeakValueDictionary()


def _shared_tls(ca: File, cert: File, key: File) -> Reloaded[grpc.ChannelCredentials]:
    """Clients share what they have read, so a gateway can open one for a new key while the files are broken."""

    def read() -> grpc.ChannelCredentials:
        pair = read_key_pair(key, cert) if key and cert else ()
        return grpc.ssl_channel_credentials(read_ca(ca) if ca else None, *pair)

    if tls := _tls_by_files.get((ca, cert, key)):
        tls.refresh(at_once=True)
    else:
        tls = _tls_by_files[ca, cert, key] = Reloaded("client's certificates", [ca, cert, key], read)
    return tls


def _absolute(file: Path | str | None) -> File:
    """The program may change its folder before the file is read again."""
    return Path(file).expanduser().absolute() if file else None


def _bearer(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()
