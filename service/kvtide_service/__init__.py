"""The kvtide service and its clients. Importing this loads neither torch nor Ray."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvtide_service.client.aio import AsyncClient
    from kvtide_service.client.errors import (
        Cancelled,
        DeadlineExceeded,
        Denied,
        InvalidRequest,
        KVTideError,
        NotFound,
        Overloaded,
        Unavailable,
    )
    from kvtide_service.client.requests import Range
    from kvtide_service.client.results import Cached, Event, Hit, Lease, PrefixBreak, Result
    from kvtide_service.client.sync import Client
    from kvtide_service.launch import StartedService, start_service

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Cached",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Denied",
    "Event",
    "Hit",
    "InvalidRequest",
    "KVTideError",
    "Lease",
    "NotFound",
    "Overloaded",
    "PrefixBreak",
    "Range",
    "Result",
    "StartedService",
    "Unavailable",
    "start_service",
]


def __getattr__(name: str) -> object:
    """The clients load gRPC, which an engine that imports only its connector may not have."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    names = "client.errors", "client.requests", "client.results", "client.sync", "client.aio", "launch"
    modules = (import_module(f"{__name__}.{module}") for module in names)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
