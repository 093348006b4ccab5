"""Reads and checks tokens and certificates, for the clients and the servers."""

import logging
import math
import re
import ssl
import time
from functools import partial
from pathlib import Path

import grpc

from kvtide.errors import InputError
from kvtide_service.net.addresses import is_loopback
from kvtide_service.settings.files import read_file
from kvtide_service.settings.reload import Reloaded

log = logging.getLogger(__name__)

MAX_TOKEN_CHARS = 1024
CONTEXT_GRACE_S = 0.25  # a connection needs microseconds, but its thread may be descheduled or throttled
TLS_FILES = "certificates"
TLS_IS_OFF = "TLS is off: whoever can read this traffic can take its tokens and prompts"


def check_token(token: str, whose: str) -> None:
    if not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN_CHARS}}}", token):
        raise InputError(f"{whose} should be one word of up to {MAX_TOKEN_CHARS:,} printable ASCII characters.")


def check_listener(
    address: str, cert: Path | None, key: Path | None, client_ca: Path | None, allow_plaintext: bool
) -> None:
    """Raise InputError unless a port that takes tokens is on loopback, has TLS, or is allowed to be in plaintext."""
    if bool(cert) != bool(key) or (client_ca and not cert):
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    if not (is_loopback(address) or cert or allow_plaintext):
        raise InputError(
            f"{address} is beyond loopback, where tokens and prompts would travel in clear text. "
            "Set --tls-cert and --tls-key, or --allow-plaintext if something else encrypts the traffic."
        )


def grpc_server_tls(
    address: str, cert: Path | None, key: Path | None, client_ca: Path | None
) -> tuple[grpc.ServerCredentials | None, list[Reloaded[grpc.ServerCertificateConfiguration]]]:
    """Return a server's credentials, and what to keep reloading for them. Each handshake takes the latest files."""
    if not (cert and key):
        if not is_loopback(address):
            log.warning(TLS_IS_OFF)
        return None, []
    files = Reloaded(TLS_FILES, [cert, key, client_ca], partial(read_server_tls, cert, key, client_ca))
    fetcher = CertificateFetcher(files)
    # The stubs do not allow for a fetcher that returns None, which gRPC documents.
    return grpc.dynamic_ssl_server_credentials(fetcher.given, fetcher, bool(client_ca)), [files]  # type: ignore[arg-type]


class CertificateFetcher:
    """Gives gRPC the new certificate if the files have changed, and otherwise None. gRPC calls it for each connection.

    gRPC holds a lock while it calls this and frees its old TLS context, but each connection picks up the context just
    after releasing that lock (`add_handshakers` in ssl_security_connector.cc). If the context is freed at that moment,
    the process crashes. So a change first waits, under that lock, for the earlier connections to get past that point.
    """

    def __init__(self, files: Reloaded[grpc.ServerCertificateConfiguration]) -> None:
        self.given = files.value
        self._files = files
        self._returned_s = -math.inf

    def __call__(self) -> grpc.ServerCertificateConfiguration | None:
        latest = self._files.value
        has_changed = latest is not self.given
        if has_changed:
            time.sleep(max(0.0, self._returned_s + CONTEXT_GRACE_S - time.monotonic()))
            self.given = latest
        self._returned_s = time.monotonic()
        return latest if has_changed else None


def read_server_tls(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCertificateConfiguration:
    clients = read_ca(client_ca) if client_ca else None
    return grpc.ssl_server_certificate_configuration([read_key_pair(key, cert)], clients)


def read_token(file: Path | str, whose: str = "the token") -> str:
    check_token(token := read_file(file).decode("utf-8-sig", "replace").strip(), f"{whose} in {file}")
    return token


def read_ca(file: Path | str) -> bytes:
    """gRPC would take a faulty file, and then fail every handshake without saying why."""
    pem = read_file(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(Path(file).expanduser())
    except ssl.SSLError:
        raise InputError(f"{file} has no PEM certificate.") from None
    return pem


def read_key_pair(key: Path | str, cert: Path | str) -> tuple[bytes, bytes]:
    pair = read_file(key), read_ca(cert)
    try:
        # Without a password OpenSSL would ask the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), "")
    except ssl.SSLError:
        raise InputError(f"{key} is not the private key of {cert}, as PEM with no passphrase.") from None
    return pair
