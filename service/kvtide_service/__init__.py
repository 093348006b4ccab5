"""The kvtide service and its clients. Importing this loads neither torch nor Ray."""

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
from kvtide_service.client.results import Cached, Event, Hit, Lease, Result
from kvtide_service.client.sync import Client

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
    "Range",
    "Result",
    "Unavailable",
]
