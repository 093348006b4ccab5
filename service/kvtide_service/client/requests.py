"""Checks a caller's arguments, and makes protobuf messages of them."""

import operator
import secrets
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypedDict, Unpack

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import invalid
from kvtide_service.client.results import Lease
from kvtide_service.limits import MAX_PROMPT_TOKENS
from kvtide_service.tracing import trace_context

TokenIds = Iterable[int]  # a list, an array, or a tensor of one dimension


class Range(NamedTuple):
    """Tokens to retain, from `start` up to `end` or the end of the prompt. Other blocks have priority 35."""

    priority: int  # 0 to 100; the lowest is evicted first
    duration_s: float = 0  # from the last use; 0 means 5 minutes
    start: int = 0
    end: int | None = None


class Options(TypedDict, total=False):
    """The optional arguments of `generate` and `stream`."""

    model: str | None  # the served name. A service with hosted ranks has only one
    ignore_eos: bool
    stop_tokens: Sequence[int]
    salt: str | None  # prompts share KV only if their salts are equal
    adapter: str | None  # a hosted engine applies none, and refuses it
    temperature: float  # 0, the default, is greedy
    top_k: int  # 0 or -1 keeps all tokens
    top_p: float
    seed: int | None  # -1 is the same as None
    priority: int  # -100 to 100; each point counts as a second spent in the queue
    timeout: float | None  # seconds, for the whole request
    start_timeout: float | None  # in its place: seconds until the request starts
    request_id: str | None
    lease: Lease | None
    shift_keep: int | None  # shift a full context, and keep this many leading tokens
    logprobs: int | None  # report each token's logprob, and those of this many likeliest tokens: 0 to 20
    session: str | None  # a hint: the conversation that the request belongs to
    ends_session: bool  # a hint: it is that conversation's last request
    trace: Mapping[str, str] | None  # W3C's traceparent and tracestate. By default those of the current span


@contextmanager
def checked() -> Iterator[None]:
    """Raise `InvalidRequest` for a value that protobuf refuses."""
    try:
        yield
    except (OverflowError, ValueError) as error:
        raise invalid(f"cannot make this request: {error}") from None


def packed(token_ids: TokenIds) -> bytes:
    if isinstance(token_ids, str | bytes):
        raise invalid("a prompt is a list of token ids, not text. Tokenize it first.")
    tokens = token_ids if isinstance(token_ids, array) and token_ids.typecode == "I" else _as_array(token_ids)
    if len(tokens) > MAX_PROMPT_TOKENS:
        raise invalid(f"the prompt has {len(tokens):,} tokens, and the limit is {MAX_PROMPT_TOKENS:,}.")
    return tokens.tobytes()


def _as_array(token_ids: TokenIds) -> "array[int]":
    values, tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids, array("I")
    try:
        tokens.fromlist(values if isinstance(values, list) else list(values))  # faster than the constructor
    except (TypeError, OverflowError) as error:
        raise invalid(f"a prompt is a flat list of token ids, from 0 up: {error}") from None
    return tokens


def prompt(token_ids: TokenIds, model: str | None, salt: str | None, adapter: str | None) -> pb.Prompt:
    return pb.Prompt(packed_tokens=packed(token_ids), model=model, salt=salt, adapter=adapter)


def trace(headers: Mapping[str, str] | None) -> pb.TraceContext | None:
    """Without headers, name OpenTelemetry's current span. Only a program that has imported its API can have one."""
    if headers is None and "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers = {}
        TraceContextTextMapPropagator().inject(headers)
    return pb.TraceContext(**trace_context(headers)) if headers else None


def generate_request(token_ids: TokenIds, max_new_tokens: int, **options: Unpack[Options]) -> pb.GenerateRequest:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    message = prompt(token_ids, options.get("model"), options.get("salt"), options.get("adapter"))
    lease = options.get("lease")
    with checked():
        return pb.GenerateRequest(
            prompt=message,
            max_new_tokens=max_new_tokens,
            request_id=options.get("request_id") or secrets.token_hex(12),
            ignore_eos=options.get("ignore_eos", False),
            stop_tokens=options.get("stop_tokens"),
            temperature=options.get("temperature"),
            top_k=options.get("top_k"),
            top_p=options.get("top_p"),
            seed=_seed(options.get("seed")),
            priority=options.get("priority"),
            timeout_s=timeout_field(options.get("timeout")),
            start_timeout_s=timeout_field(options.get("start_timeout")),
            lease_id=lease.id if lease else None,
            shift_keep=options.get("shift_keep"),
            logprobs=options.get("logprobs"),
            session=options.get("session"),
            ends_session=options.get("ends_session", False),
            trace=trace(options.get("trace")),
        )


def timeout_field(timeout: float | None) -> float | None:
    """In a message 0 means none, but a caller's 0 has already run out."""
    return None if timeout is None else max(timeout, 1e-9)


def _seed(seed: int | None) -> int | None:
    """Other engines take -1 for no seed, and OpenAI's API allows any other negative one."""
    return None if seed is None or seed == -1 else operator.index(seed) % 2**64


def sibling_seed(seed: int, index: int) -> int:
    """Return the seed of one of several samples, of which the first has `seed`."""
    return (seed + index) % 2**64


def siblings(first: pb.GenerateRequest, n: int) -> list[pb.GenerateRequest]:
    """`n` requests that differ only in id and seed."""
    if n < 1:
        raise invalid(f"n is {n}, and must be at least 1.")
    requests = [pb.GenerateRequest() for _ in range(n)]
    for index, request in enumerate(requests):
        request.CopyFrom(first)
        request.request_id += f"/{index}"
        if index:
            request.lease_id = 0
        if first.HasField("seed"):
            request.seed = sibling_seed(first.seed, index)
    return requests
