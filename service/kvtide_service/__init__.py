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
    "Unavailable",
]


def __getattr__(name: str) -> object:
    """The clients load gRPC, which an engine that imports only its connector may not have."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (
        import_module(f"{__name__}.client.{module}") for module in ("errors", "requests", "results", "sync", "aio")
    )
    return next(getattr(module, name) for module in modules if hasattr(module, name))
