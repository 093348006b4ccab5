"""What clients and the service both know about tokens and certificates."""

import logging
import re
import ssl
from functools import partial
from pathlib import Path

import grpc

from kvtide.errors import InputError
from kvtide_service.net.addresses import is_loopback
from kvtide_service.settings.files import read_file
from kvtide_service.settings.reload import Reloaded

log = logging.getLogger(__name__)

MAX_TOKEN_CHARS = 1024
TLS_FILES = "certificates"
TLS_IS_OFF = "TLS is off: whoever can read this traffic can take its tokens and prompts"


def check_token(token: str, whose: str) -> None:
    if not re.fullmatch(rf"[!-~]{{1,{MAX_TOKEN_CHARS}}}", token):
        raise InputError(f"{whose} should be one word of up to {MAX_TOKEN_CHARS:,} printable ASCII characters.")


def check_listener(
    address: str, cert: Path | None, key: Path | None, client_ca: Path | None, allow_plaintext: bool
) -> None:
    """The rule for every port that takes tokens."""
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
    given = files.value

    def changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC replaces its TLS context for each answer but None, which can crash it beside other handshakes."""
        nonlocal given
        before, given = given, files.value
        return None if given is before else given

    # The stubs do not allow for None, which gRPC documents.
    return grpc.dynamic_ssl_server_credentials(given, changed, bool(client_ca)), [files]  # type: ignore[arg-type]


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
