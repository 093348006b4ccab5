"""The client's end of a multiplexed stream, with no I/O: both clients drive it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from google.protobuf.message import Message
from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import CODES, KVTideError, closed, error_for
from kvtide_service.client.results import Event, Result, top_logprobs_of
from kvtide_service.client.tokenizer import KnownTokenizer
from kvtide_service.limits import SAFE_MESSAGE_BYTES

BATCH_BYTES = 1 << 20
GRACE_S = 1.0
MAX_WAIT_S = 1e9
REDIAL_S = 0.1

CLOSED = closed()
HUNG_UP = error_for(StatusCode.UNAVAILABLE, "the service closed the stream")
NO_LOGPROBS = "logprobs is set, but the service is of a version that gives none. Upgrade it."

Deliver = Callable[[Event | KVTideError], None]


@dataclass(slots=True)
class _Call:
    request: pb.GenerateRequest
    deliver: Deliver
    every_event: bool  # or only the last
    tokens: list[int] = field(default_factory=list)
    weights: str = ""  # that generated its first tokens
    opened_s: float = field(default_factory=time.monotonic)
    logprobs: list[float] | None = None  # a list if it asks for them, as is the next
    top_logprobs: list[dict[int, float]] | None = None

    def last_event(self, summary: pb.Summary) -> Event:
        result = Result.of(self.tokens, summary, self.logprobs, self.top_logprobs)
        return Event([], result) if self.logprobs is None else Event([], result, [], [])

    def resend_request(self) -> pb.GenerateRequest:
        """The request to send on a new stream, less its lease. Its id gives the same seed, and so the same answer."""
        request = pb.GenerateRequest()
        request.CopyFrom(self.request)
        request.resend = True
        request.lease_id = 0
        request.received.extend(self.tokens)
        request.weights = self.weights
        if request.timeout_s:
            request.timeout_s = max(1e-9, request.timeout_s - (time.monotonic() - self.opened_s))
        return request


class Calls:
    """The open requests of one multiplexed stream. They outlive a broken gRPC stream, and are sent again."""

    def __init__(self, reconnect_s: float, tokenizer: KnownTokenizer) -> None:
        self.error: KVTideError | None = None  # set once it has ended for good
        self.attempt = 0  # which of its gRPC streams is the current one
        self._reconnect_s = reconnect_s
        self._tokenizer = tokenizer
        self._weights = ""  # of the service that answers the current stream
        self._give_up_s: float | None = 0.0  # None while the service answers. No retry until it has once
        self._open: dict[int, _Call] = {}
        self._unsent: deque[tuple[int, pb.GenerateRequest | None]] = deque()
        self._numbers = count()

    def open(self, request: pb.GenerateRequest, deliver: Deliver, *, every_event: bool) -> int:
        self._tokenizer.name_in(request)
        number = next(self._numbers)
        call = self._open[number] = _Call(request, deliver, every_event)
        if request.HasField("logprobs"):
            call.logprobs = []
            call.top_logprobs = []
        self._unsent.append((number, request))
        return number

    def cancel(self, number: int) -> None:
        if self._open.pop(number, None):
            self._unsent.append((number, None))

    def next_message(self) -> pb.MultiplexRequest | None:
        """The new requests and cancellations that wait to be sent, up to `BATCH_BYTES`."""
        if not self._unsent or (self.attempt and self._give_up_s is not None):
            return None
        message, size = pb.MultiplexRequest(), 0
        while self._unsent:
            number, request = self._unsent[0]
            size += size_in_batch(request)
            if size > BATCH_BYTES and (message.open or message.cancel):
                break
            self._unsent.popleft()
            if request is None:
                message.cancel.append(number)
            else:
                message.open.add(call=number, request=request)
        return message

    def receive(self, response: pb.MultiplexResponse) -> bool:
        """Deliver a response's tokens and results. True if it is a stream's first, which lets resending begin."""
        first = self._give_up_s is not None
        self._give_up_s = None
        if first:
            self._on_first_response(response)
        tokens, at = list(response.token_ids), 0
        for number, size in zip(response.calls, response.counts, strict=True):
            new, at = tokens[at : at + size], at + size
            if call := self._open.get(number):
                if not call.tokens:
                    call.weights = self._weights
                call.tokens += new
                if call.logprobs is not None and call.top_logprobs is not None:
                    if number not in response.logprobs:
                        self.cancel(number)
                        call.deliver(error_for(StatusCode.FAILED_PRECONDITION, NO_LOGPROBS))
                        continue
                    values = list(response.logprobs[number].values)
                    top = top_logprobs_of(response.logprobs[number])
                    call.logprobs += values
                    call.top_logprobs += top
                    if call.every_event:
                        call.deliver(Event(new, None, values, top))
                elif call.every_event:
                    call.deliver(Event(new))
        for end in response.ends:
            if call := self._open.pop(end.call, None):
                call.deliver(error_for(CODES[end.code], end.message) if end.code else call.last_event(end.summary))
        return first

    def should_reconnect(self, error: KVTideError) -> bool:
        """Record that the gRPC stream has ended. True if another is to be opened, to send the open calls again."""
        self.attempt += 1
        if self._give_up_s is None:
            self._give_up_s = time.monotonic() + self._reconnect_s
            self._unsent = deque((number, call.resend_request()) for number, call in self._open.items())
        if error.code != StatusCode.UNAVAILABLE or not self._open or time.monotonic() >= self._give_up_s:
            self.fail(error)
        return self.error is None

    def fail(self, error: KVTideError) -> None:
        self.error = self.error or error
        while self._open:
            self._open.popitem()[1].deliver(error_for(self.error.code, str(self.error)))

    def _on_first_response(self, response: pb.MultiplexResponse) -> None:
        """Learn the service's model. Calls that were opened before its tokenizer was known name it from now on."""
        self._weights = response.weights
        self._tokenizer.learn(response)
        for call in self._open.values():
            self._tokenizer.name_in(call.request)


def needs_own_stream(request: Message) -> bool:
    """True if a request may exceed the service's message limit, which would end the stream for all its calls."""
    return size_in_batch(request) > SAFE_MESSAGE_BYTES


def size_in_batch(request: Message | None) -> int:
    """Return at least the bytes that a call adds to a message. None stands for a cancellation."""
    return 10 if request is None else request.ByteSize() + 32


class Deadline:
    """The service enforces a request's timeout. This ends the wait, a little later, if the service is silent."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._at_s = time.monotonic() + request.timeout_s + GRACE_S if 0 < request.timeout_s < MAX_WAIT_S else None

    @property
    def left_s(self) -> float | None:
        return None if self._at_s is None else max(0, self._at_s - time.monotonic())

    @staticmethod
    def error() -> KVTideError:
        return error_for(StatusCode.DEADLINE_EXCEEDED, "the request ran out of time, and the service has not answered")


def unwrap(item: Event | KVTideError) -> Event:
    if isinstance(item, KVTideError):
        raise item
    return item
