"""The settings of `kvtide gateway` and `kvtide picker`. Each field is also its flag."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtide.errors import InputError
from kvtide_service.client import environment
from kvtide_service.client.aio import AsyncClient
from kvtide_service.logs import LogFormat
from kvtide_service.net.addresses import DEFAULT_ADDRESS, split_address
from kvtide_service.net.credentials import check_listener


def _flag(name: str, text: str, variable: str = "", **options: Any) -> Any:
    envvar = variable or f"KVTIDE_GATEWAY_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=envvar, help=text, **options)


@dataclass(frozen=True)
class GatewaySettings:
    address: Annotated[str, typer.Argument(envvar=environment.ADDRESS, help="HOST:PORT of kvtide serve.")] = (
        DEFAULT_ADDRESS
    )
    listen: Annotated[str, _flag("listen", "HOST:PORT for the API. Port 0 takes a free port.")] = "127.0.0.1:8080"
    metrics_listen: Annotated[
        str | None,
        _flag(
            "metrics-listen",
            "HOST:PORT, without TLS, for /health, /livez and /metrics. /metrics is then served only here.",
        ),
    ] = None
    tls_cert: Annotated[Path | None, _flag("tls-cert", "The gateway's certificate chain, as PEM.")] = None
    tls_key: Annotated[Path | None, _flag("tls-key", "The private key of --tls-cert, as PEM.")] = None
    tls_client_ca: Annotated[Path | None, _flag("tls-client-ca", "Require client certificates signed by this CA.")] = (
        None
    )
    tls_ca: Annotated[
        Path | None, _flag("tls-ca", "Call the service with TLS, and trust this CA.", environment.TLS_CA)
    ] = None
    client_cert: Annotated[
        Path | None,
        _flag("client-cert", "The certificate to show the service, for mutual TLS.", environment.CLIENT_CERT),
    ] = None
    client_key: Annotated[
        Path | None, _flag("client-key", "The private key of --client-cert.", environment.CLIENT_KEY)
    ] = None
    allow_plaintext: Annotated[
        bool,
        _flag(
            "allow-plaintext",
            "Allow API keys to cross the network without TLS, as behind a service mesh.",
            environment.ALLOW_PLAINTEXT,
        ),
    ] = False
    engine_key_file: Annotated[Path | None, _flag("engine-key-file", "A file with the engines' --api-key.")] = None
    tokenizer: Annotated[
        str,
        _flag(
            "tokenizer",
            "A Hugging Face name or a folder, instead of the model's own. With several models, use a path such as "
            "/tokenizers/{model}: it applies to each model for which it exists.",
        ),
    ] = ""
    chat_template: Annotated[
        Path | None,
        _flag("chat-template", "A Jinja file, instead of the model's own. It takes {model} as --tokenizer does."),
    ] = None
    drain_s: Annotated[float, _flag("drain-s", "Seconds that open requests get to finish after SIGTERM.", min=0)] = 30
    log_format: Annotated[LogFormat, _flag("log-format", "Plain text, or one JSON object on each line.")] = "text"
    log_requests: Annotated[bool, _flag("log-requests", "Log every request, not only those that fail.")] = False

    def __post_init__(self) -> None:
        addresses = {"--listen": self.listen, "the service's address": self.address}
        if self.metrics_listen is not None:
            addresses["--metrics-listen"] = self.metrics_listen
        for name, address in addresses.items():
            try:
                split_address(address)
            except ValueError as error:
                raise InputError(f"{name} cannot be {address!r}: {error}.") from None
        check_listener(self.listen, self.tls_cert, self.tls_key, self.tls_client_ca, self.allow_plaintext)

    def client(self, key: str) -> AsyncClient:
        """Return a client of the service with this API key as its token. KVTIDE_TOKEN is never used."""
        return AsyncClient(
            self.address,
            token=key or "none",  # no tenant has this token. A client without any would not turn TLS on
            tls_ca=self.tls_ca,
            tls_cert=self.client_cert,
            tls_key=self.client_key,
            allow_plaintext=self.allow_plaintext,
        )


@dataclass(frozen=True)
class PickerSettings(GatewaySettings):
    listen: Annotated[str, _flag("listen", "HOST:PORT for ext_proc. Port 0 takes a free port.")] = "127.0.0.1:9002"
