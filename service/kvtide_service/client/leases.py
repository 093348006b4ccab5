"""The asyncio client's end of a MultiplexLeases stream.

A unary gRPC call costs the coordinator more than placing a request does. On this stream, all the calls that are made
in one turn of the event loop share a message, and so do their answers.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any

import grpc
from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.calls import BATCH_BYTES, CLOSED, HUNG_UP, MAX_WAIT_S, size_in_batch
from kvtide_service.client.errors import CODES, KVTideError, error_for, from_rpc
from kvtide_service.client.requests import timeout_field

LEASE_METHODS = {"Admit": "admit", "Renew": "renew", "Release": "release"}  # with the field of `LeaseCalls.Open`
LATE = error_for(StatusCode.DEADLINE_EXCEEDED, "the request ran out of time")

LeaseRequest = pb.AdmitRequest | pb.LeaseId


class LeaseStream:
    """Its calls behave like unary ones: when the stream breaks they fail, and they are not sent again.

    It also has the channel and the token with which it was opened, so that its owner can tell when to replace it.
    """

    def __init__(self, stub: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self.stub = stub
        self.metadata = metadata
        self.error: KVTideError | None = None  # set once it has ended
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[pb.Lease | KVTideError]] = {}
        self._unsent: deque[tuple[int, Callable[[pb.LeaseCalls], object]]] = deque()  # a size, and what adds the call
        self._numbers = count()
        self._changed = asyncio.Event()
        self._accepted = False  # until then nothing is written, or gRPC may report a failed write and not the refusal
        self._retired = False
        self.reader = asyncio.create_task(self._read())

    async def call(self, rpc: str, request: LeaseRequest, timeout: float | None) -> pb.Lease:
        """Make one of the `LEASE_METHODS`' calls. The answer to a Release is an empty lease."""
        number = self._open(LEASE_METHODS[rpc], request, timeout)
        future = self._waiting[number] = self._loop.create_future()
        timer = None
        if timeout is not None and timeout < MAX_WAIT_S:
            timer = self._loop.call_later(timeout, _resolve, future, LATE)
        try:
            answer: pb.Lease | KVTideError = await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled() and isinstance(unseen := future.result(), pb.Lease):
                self._release_if_new(unseen)
            raise
        finally:
            if timer:
                timer.cancel()
            if self._waiting.pop(number, None):
                self._send(size_in_batch(None), lambda batch: batch.cancel.append(number))
        if isinstance(answer, KVTideError):
            raise error_for(answer.code, str(answer))
        return answer

    def retire(self) -> None:
        """End the stream once its open calls have their answers."""
        self._retired = True
        self._changed.set()

    def fail(self, error: KVTideError) -> None:
        self.error = self.error or error
        while self._waiting:
            _resolve(self._waiting.popitem()[1], self.error)
        self._changed.set()

    def _open(self, method: str, request: LeaseRequest, timeout: float | None = None) -> int:
        number = next(self._numbers)
        fields = {"call": number, "timeout_s": timeout_field(timeout), method: request}
        self._send(size_in_batch(request), lambda batch: batch.open.add(**fields))
        return number

    def _send(self, size_bytes: int, add: Callable[[pb.LeaseCalls], object]) -> None:
        self._unsent.append((size_bytes, add))
        self._changed.set()

    def _release_if_new(self, lease: pb.Lease) -> None:
        """Release a lease that was granted just as its caller gave up. Only Admit's answer names a tokenizer."""
        if lease.tokenizer:
            self._open("release", pb.LeaseId(lease_id=lease.lease_id))

    async def _batches(self) -> AsyncIterator[pb.LeaseCalls]:
        while not self.error and (self._unsent or self._waiting or not self._retired):
            if not (self._unsent and self._accepted):
                self._changed.clear()
                await self._changed.wait()
                continue
            batch = pb.LeaseCalls()
            size_bytes = 0
            while self._unsent and (not size_bytes or size_bytes + self._unsent[0][0] <= BATCH_BYTES):
                more_bytes, add = self._unsent.popleft()
                size_bytes += more_bytes
                add(batch)
            yield batch

    async def _read(self) -> None:
        try:
            async for response in self.stub.MultiplexLeases(self._batches(), metadata=self.metadata):
                for answer in response.answers:
                    future = self._waiting.pop(answer.call, None)
                    if future is None or future.done():
                        self._release_if_new(answer.lease)
                    else:
                        code = answer.code
                        future.set_result(error_for(CODES[code], answer.message) if code else answer.lease)
                if self._retired or not self._accepted:
                    self._accepted = True
                    self._changed.set()
            self.fail(HUNG_UP)
        except grpc.RpcError as broken:
            self.fail(from_rpc(broken))
        except grpc.aio.UsageError:  # the channel was closed just now
            pass
        finally:
            self.fail(CLOSED)


def _resolve(future: "asyncio.Future[pb.Lease | KVTideError]", error: KVTideError) -> None:
    if not future.done():
        future.set_result(error)
