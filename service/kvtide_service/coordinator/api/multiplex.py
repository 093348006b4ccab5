"""The server's end of a gRPC stream that carries many calls. Multiplex and MultiplexLeases share it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import MAX_CALLS_PER_STREAM, STALLED_READER_S

OPENS_PER_TURN = 64
NOT_READ = f"the stream has not been read for {STALLED_READER_S:g} s"

Batches = AsyncIterator[pb.MultiplexRequest] | AsyncIterator[pb.LeaseCalls]


class Multiplexer:
    """Opens and cancels calls as the client says, and sends one message for all that have something to send."""

    def __init__(self, runtime: Runtime, caller: Caller) -> None:
        self.calls: dict[int, Call] = {}  # by number, until their last message
        self._runtime = runtime
        self._caller = caller
        self._stream = ResponseStream()
        self._writing = asyncio.Lock()

    async def serve(
        self,
        batches: Batches,
        open_call: Callable[[Call, Any], None],
        respond: Callable[[dict[Call, None]], Message | None],
    ) -> None:
        """Run until the client has sent its last message and no call is open. If the stream breaks, cancel the calls.

        `open_call` gets each new call with its `Open` message. `respond` makes one message for the calls that are
        due, and removes those that it completes from `calls`.
        """
        stream = self._stream
        reader = asyncio.create_task(self._read(batches, open_call))
        reader.add_done_callback(lambda _: stream.woken.set())
        try:
            while not reader.done() or (reader.result() is None and self.calls):
                if (due := await stream.take()) and (response := respond(due)) is not None:
                    async with self._writing:
                        await write_or_abort(self._runtime, self._caller, response, self.calls.values())
                if stream.broken and not stream.due:
                    raise stream.broken
        finally:
            reader.cancel()
            for call in self.calls.values():
                self._runtime.cancel(call)

    async def _read(self, batches: Batches, open_call: Callable[[Call, Any], None]) -> None:
        calls = self.calls
        opened = 0
        async for batch in batches:
            if max(len(batch.open), len(batch.cancel)) > MAX_CALLS_PER_STREAM:
                raise invalid(f"a message opens and cancels at most {MAX_CALLS_PER_STREAM:,} calls.")
            for opening in batch.open:
                number = opening.call
                if number in calls:
                    raise invalid(f"call {number} is open already")
                if len(calls) >= MAX_CALLS_PER_STREAM:
                    raise error_for(
                        StatusCode.RESOURCE_EXHAUSTED, f"a stream carries at most {MAX_CALLS_PER_STREAM:,} calls"
                    )
                calls[number] = Call(self._stream, self._caller.tenant, number)
                open_call(calls[number], opening)
                opened += 1
                if opened % OPENS_PER_TURN == 0:
                    # Other streams get a turn, and a client that does not read its answers is not read either.
                    async with self._writing:
                        await asyncio.sleep(0)
            for number in batch.cancel:
                if cancelled := calls.pop(number, None):
                    self._runtime.cancel(cancelled)
                    self._stream.due.pop(cancelled, None)


async def write_or_abort(runtime: Runtime, caller: Caller, message: Message, calls: Iterable[Call]) -> None:
    """Send a message. If the client does not accept it in time, end these calls so that their memory is freed."""
    timer = asyncio.get_running_loop().call_later(STALLED_READER_S, runtime.abort_for_retry, calls, NOT_READ)
    try:
        await caller.write(message)
    finally:
        timer.cancel()
