"""The flags with which a command reaches a running service."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtide_service.client import environment
from kvtide_service.client.channel import Access
from kvtide_service.client.errors import Denied, Unavailable, error_for
from kvtide_service.client.sync import Client
from kvtide_service.net.addresses import DEFAULT_ADDRESS
from kvtide_service.settings.flags import signed


@contextmanager
def _connect(
    address: Annotated[
        str, typer.Argument(envvar=environment.ADDRESS, help="The HOST:PORT of the service.")
    ] = DEFAULT_ADDRESS,
    token_file: Annotated[
        Path | None,
        typer.Option(
            envvar=environment.TOKEN_FILE, help="A file with the access token. Without it, $KVTIDE_TOKEN is used."
        ),
    ] = None,
    tls_ca: Annotated[
        Path | None, typer.Option(envvar=environment.TLS_CA, help="Use TLS, and trust the CA in this PEM file.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(envvar=environment.CLIENT_CERT, help="The client's certificate, for mutual TLS.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(envvar=environment.CLIENT_KEY, help="The private key of --tls-cert.")
    ] = None,
    allow_plaintext: Annotated[
        bool,
        typer.Option(
            "--allow-plaintext",
            envvar=environment.ALLOW_PLAINTEXT,
            help="Allow sending the token to another machine without TLS.",
        ),
    ] = False,
) -> Iterator[Client]:
    tls = Access(tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
    try:
        with Client(address, **tls | Access(token_file=token_file, allow_plaintext=allow_plaintext)) as client:
            yield client
    except Denied as error:
        raise error_for(error.code, f"{error} Set KVTIDE_TOKEN or --token-file.") from None
    except Unavailable as error:
        advice = "Is `kvtide serve` running, and do --tls-ca and --allow-plaintext match it?"
        raise error_for(error.code, f"{address} is unavailable ({error}). {advice}") from None


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the address and the flags of `_connect`, and pass it a client as its first argument."""
    added = inspect.signature(_connect).parameters

    def run(**arguments: Any) -> None:
        with _connect(**{name: arguments.pop(name) for name in added}) as client:
            command(client, **arguments)

    return signed(run, command, added.values())
