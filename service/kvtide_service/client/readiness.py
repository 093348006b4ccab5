"""Waiting for the health service, which needs no token, to say that the service is ready."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvtide_service.client.errors import error_for, from_rpc

POLL_S = 0.1


class Readiness:
    """The state of one `wait_ready`: whether the service is ready, and when to give up."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self.ready = False
        self._deadline = time.monotonic() + timeout_s
        self._late = f"{address} was not ready within {timeout_s:g} s"

    def check(self, channel: Any) -> Any:
        timeout_s = max(1, self._deadline - time.monotonic())
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=timeout_s)

    def record(self, response: HealthCheckResponse) -> None:
        self.ready = response.status == HealthCheckResponse.SERVING

    @contextmanager
    def attempt(self) -> Iterator[None]:
        cause = "it is starting or draining, or has no rank"
        try:
            yield
        except grpc.RpcError as error:
            cause = str(from_rpc(error))
        if not self.ready and time.monotonic() > self._deadline:
            raise error_for(grpc.StatusCode.DEADLINE_EXCEEDED, f"{self._late}: {cause}")
