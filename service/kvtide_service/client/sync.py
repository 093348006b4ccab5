"""The blocking client."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack

import grpc

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.base import BaseClient, R, unchanged
from kvtide_service.client.calls import CLOSED, HUNG_UP, REDIAL_S, Calls, Deadline, needs_own_stream, unwrap
from kvtide_service.client.channel import Access
from kvtide_service.client.errors import KVTideError, from_rpc, guarded, translated
from kvtide_service.client.readiness import POLL_S, Readiness
from kvtide_service.client.results import Event, Result


class BlockingInbox(SimpleQueue[Event | KVTideError]):
    deadline: Deadline

    def next_event(self) -> Event:
        try:
            return unwrap(self.get(timeout=self.deadline.left_s))
        except Empty:
            raise self.deadline.error() from None


class Client(BaseClient):
    """A connection to a kvtide service. Any number of threads may share it."""

    _grpc = grpc

    def __init__(self, address: str | None = None, **access: Unpack[Access]) -> None:
        super().__init__(address, **access)
        self._connection()
        self._calls: Calls | None = None
        self._changed = threading.Condition()  # its lock is re-entrant, as a collected iterator may cancel at any time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel all open requests."""
        self._closed = True
        if self._calls:
            self._fail(self._calls, CLOSED)
        for channel, _ in self._channels:
            channel.close()

    def wait_ready(self, timeout: float = 60) -> None:
        """Wait until the service can take requests. This asks the health service, so it does not check the token."""
        readiness = Readiness(self.address, timeout)
        while True:
            self._check_open()
            with readiness.attempt():
                readiness.record(readiness.check(self._channel))
            if readiness.ready:
                return
            time.sleep(POLL_S)

    def import_kv(self, parts: Iterable[pb.KVPart]) -> int:
        """Store what `export_kv` yielded. Returns how many tokens the cache now has of that prompt."""
        with guarded(parts) as feed:
            return self._call("Import", feed, lambda response: int(response.tokens), None)

    def _call(
        self, rpc: str, request: object, convert: Callable[[Any], R] = unchanged, timeout: float | None = 30
    ) -> R:
        with translated():
            response = self._start(rpc, request, timeout)
        self._tokenizer.learn(response, request)
        return convert(response)

    def _stream_call(self, rpc: str, request: object) -> Iterator[Any]:
        call = self._start(rpc, request)
        try:
            with translated():
                yield from call
        finally:
            call.cancel()

    def _generate(self, messages: list[pb.GenerateRequest], convert: Callable[[list[Result]], R]) -> R:
        with ExitStack() as stack:
            inboxes = [stack.enter_context(self._open(message, every_event=False)) for message in messages]
            return convert([result for inbox in inboxes if (result := inbox.next_event().result)])

    def _stream_events(self, make_request: Callable[[], pb.GenerateRequest]) -> Iterator[Event]:
        with self._open(make_request(), every_event=True) as inbox:
            while (event := inbox.next_event()).result is None:
                yield event
            yield event

    @contextmanager
    def _open(self, request: pb.GenerateRequest, *, every_event: bool) -> Iterator[BlockingInbox]:
        alone = needs_own_stream(request)
        inbox = BlockingInbox()
        inbox.deadline = Deadline(request)
        with self._changed:
            self._check_open()
            if alone or (calls := self._calls) is None or calls.error:
                calls = Calls(self._target.reconnect_s, self._tokenizer)
                self._calls = self._calls if alone else calls
                threading.Thread(target=self._run_stream, args=(calls,), name="kvtide-client", daemon=True).start()
            number = calls.open(request, inbox.put, every_event=every_event)
            self._changed.notify_all()
        try:
            yield inbox
        finally:
            with self._changed:
                calls.cancel(number)
                self._changed.notify_all()
            if alone:
                self._fail(calls, CLOSED)

    def _messages(self, calls: Calls, attempt: int) -> Iterator[pb.MultiplexRequest]:
        """Yield what one gRPC stream sends. After the last, the service ends the stream once it has no calls."""
        while True:
            with self._changed:
                while (message := calls.next_message() if calls.attempt == attempt else None) is None:
                    if calls.error or calls.attempt != attempt:
                        return
                    self._changed.wait()
            yield message

    def _run_stream(self, calls: Calls) -> None:
        """Read responses, and open a new gRPC stream whenever one breaks, until `calls` gives up."""
        try:
            while not self._closed:
                error = self._read(calls)
                with self._changed:
                    self._changed.notify_all()
                    if not calls.should_reconnect(error):
                        return
                time.sleep(REDIAL_S)
        finally:
            self._fail(calls, CLOSED)

    def _read(self, calls: Calls) -> KVTideError:
        try:
            for response in self._stub.Multiplex(self._messages(calls, calls.attempt), metadata=self._target.metadata):
                with self._changed:
                    if calls.receive(response):
                        self._changed.notify_all()
        except grpc.RpcError as broken:
            return from_rpc(broken)
        except ValueError:  # the channel was closed just now
            return CLOSED
        return HUNG_UP

    def _fail(self, calls: Calls, error: KVTideError) -> None:
        with self._changed:
            calls.fail(error)
            self._changed.notify_all()
