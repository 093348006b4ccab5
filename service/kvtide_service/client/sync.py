"""The blocking client."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack

import grpc

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service.client import requests
from kvtide_service.client.calls import CLOSED, HUNG_UP, REDIAL_S, Calls, Deadline, travels_alone, unwrap
from kvtide_service.client.channel import Access, Target
from kvtide_service.client.errors import KVTideError, Source, closed, from_rpc, translated
from kvtide_service.client.readiness import POLL_S, Readiness
from kvtide_service.client.requests import Options, Range, TokenIds
from kvtide_service.client.results import Event, Hit, Lease, Result, hits_of
from kvtide_service.client.tokenizer import KnownTokenizer
from kvtide_service.net.addresses import DEFAULT_ADDRESS


class Inbox(SimpleQueue[Event | KVTideError]):
    deadline: Deadline

    def next_event(self) -> Event:
        try:
            return unwrap(self.get(timeout=self.deadline.left_s))
        except Empty:
            raise self.deadline.error() from None


class Client:
    """A connection to a kvtide service. Any number of threads may share it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **access: Unpack[Access]) -> None:
        self.address, self._target = address, Target(address, **access)
        self._tokenizer = KnownTokenizer()
        self._channel = self._target.channel(grpc)
        self._stub: Any = CoordinatorStub(self._channel)  # type: ignore[no-untyped-call]
        self._calls: Calls | None = None
        self._closed = False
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
        self._channel.close()

    def wait_ready(self, timeout: float = 60) -> None:
        self._check_open()
        readiness = Readiness(self._channel, self.address, timeout)
        while True:
            with readiness.attempt():
                readiness.hear(readiness.ask())
            if readiness.ready:
                return
            time.sleep(POLL_S)
            self._check_open()

    def generate(self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]) -> Result:
        return self._results([requests.generate_request(token_ids, max_new_tokens, **options)])[0]

    def generate_n(
        self, token_ids: TokenIds, n: int, max_new_tokens: int = 64, **options: Unpack[Options]
    ) -> list[Result]:
        """`n` samples. The prompt is computed once, and they share its pages."""
        return self._results(requests.siblings(requests.generate_request(token_ids, max_new_tokens, **options), n))

    def stream(
        self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]
    ) -> Generator[Event, None, None]:
        """The request starts with the iteration. Closing the iterator cancels it."""
        with self._call(requests.generate_request(token_ids, max_new_tokens, **options), every_event=True) as inbox:
            while (event := inbox.next_event()).result is None:
                yield event
            yield event

    def admit(
        self,
        token_ids: TokenIds,
        max_new_tokens: int,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        priority: int = 0,
        ttl: float = 0,
        timeout: float | None = None,
    ) -> Lease:
        """Wait for room on a rank. The lease ends `ttl` seconds after it was granted or last renewed."""
        request = requests.admit_request(requests.prompt(token_ids, salt, adapter), max_new_tokens, priority, ttl)
        return Lease.of(self._ask("Admit", request, timeout))

    def renew(self, lease: Lease) -> Lease:
        return lease.renewed(self._ask("Renew", pb.LeaseId(lease_id=lease.id)))

    def release(self, lease: Lease) -> None:
        self._ask("Release", pb.LeaseId(lease_id=lease.id))

    def suspend(self, request_id: str) -> None:
        self._ask("Suspend", pb.RequestId(request_id=request_id))

    def resume(self, request_id: str) -> None:
        self._ask("Resume", pb.RequestId(request_id=request_id))

    def lookup(self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None) -> list[Hit]:
        """How much of a prompt each rank could take from the cache, the best rank first."""
        return hits_of(self._ask("Lookup", pb.LookupRequest(prompt=requests.prompt(token_ids, salt, adapter))))

    def prefetch(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> pb.PrefetchResponse:
        """Bring a prompt's blocks from the host tier to a device, as far as there is room."""
        request = pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter))
        response: pb.PrefetchResponse = self._ask("Prefetch", request)
        return response

    def offload(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> pb.OffloadResponse:
        """Move a prompt's blocks to the host tier, except those in use."""
        request = pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter))
        response: pb.OffloadResponse = self._ask("Offload", request)
        return response

    def retain(
        self, token_ids: TokenIds, ranges: Iterable[Range], *, salt: str | None = None, adapter: str | None = None
    ) -> int:
        """Have some of a prompt's blocks evicted after, or before, this tenant's others. Returns how many."""
        request = requests.retain_request(requests.prompt(token_ids, salt, adapter), ranges)
        return int((self._ask("Retain", request)).blocks)

    def invalidate(
        self, *, salt: str | None = None, adapter: str | None = None, model: str | None = None
    ) -> pb.InvalidateResponse:
        """Give one of the three. A salt or an adapter is this tenant's own, and the model is for the operator."""
        request = requests.invalidate_request(salt=salt, adapter=adapter, model=model)
        response: pb.InvalidateResponse = self._ask("Invalidate", request)
        return response

    def export_kv(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> Generator[pb.KVPart, None, None]:
        """The KV of as much of the prompt as is cached, for `import_kv`."""
        return self._stream_of("Export", pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter)))

    def import_kv(self, parts: Iterable[pb.KVPart]) -> int:
        """Returns how many tokens the cache now has of the exported prompt."""
        with Source() as source:
            return int(self._ask("Import", source.guard(parts), None).tokens)

    def watch(self) -> Generator[pb.KVEventBatch, None, None]:
        """For the operator: what each rank has cached, and then every change."""
        return self._stream_of("Watch", pb.Empty())

    def drain(self, node: str, *, undo: bool = False) -> pb.StatusResponse:
        """For the operator: have a node give up its requests and its ranks."""
        status: pb.StatusResponse = self._ask("Drain", pb.DrainRequest(node=node, undo=undo))
        return status

    def describe(self) -> pb.Description:
        description: pb.Description = self._ask("Describe", pb.Empty())
        return description

    def set_budget(self, size_bytes: int, *, node: str = "") -> pb.StatusResponse:
        """For the operator: change each node's host budget. Memory goes back to the kernel in the background."""
        status: pb.StatusResponse = self._ask("SetBudget", requests.budget_request(size_bytes, node))
        return status

    def status(self, timeout: float = 30) -> pb.StatusResponse:
        """For the operator."""
        status: pb.StatusResponse = self._ask("Status", pb.Empty(), timeout)
        return status

    def _check_open(self) -> None:
        if self._closed:
            raise closed()

    def _ask(self, method: str, request: object, timeout: float | None = 30) -> Any:
        self._check_open()
        self._tokenizer.name_in(request)
        with translated():
            response = getattr(self._stub, method)(request, timeout=timeout, metadata=self._target.metadata)
        self._tokenizer.learn(response)
        return response

    def _stream_of(self, method: str, request: object) -> Generator[Any, None, None]:
        self._check_open()
        self._tokenizer.name_in(request)
        call = getattr(self._stub, method)(request, metadata=self._target.metadata)
        try:
            with translated():
                yield from call
        finally:
            call.cancel()

    def _results(self, messages: list[pb.GenerateRequest]) -> list[Result]:
        with ExitStack() as stack:
            inboxes = [stack.enter_context(self._call(message, every_event=False)) for message in messages]
            return [result for inbox in inboxes if (result := inbox.next_event().result)]

    @contextmanager
    def _call(self, request: pb.GenerateRequest, *, every_event: bool) -> Iterator[Inbox]:
        inbox, alone = Inbox(), travels_alone(request)
        inbox.deadline = Deadline(request)
        with self._changed:
            self._check_open()
            if alone or (calls := self._calls) is None or calls.error:
                calls = Calls(self._target.reconnect_s, self._tokenizer)
                self._calls = self._calls if alone else calls
                threading.Thread(target=self._carry, args=(calls,), name="kvtide-client", daemon=True).start()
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
        """When it ends, the service ends the stream as soon as that has no calls."""
        while True:
            with self._changed:
                while (message := calls.next_message() if calls.attempt == attempt else None) is None:
                    if calls.error or calls.attempt != attempt:
                        return
                    self._changed.wait()
            yield message

    def _carry(self, calls: Calls) -> None:
        try:
            while not self._closed:
                error = self._read(calls)
                with self._changed:
                    self._changed.notify_all()
                    if not calls.broke(error):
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
