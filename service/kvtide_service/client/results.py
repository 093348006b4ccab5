"""What calls return."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple, Self

from kvtide_proto.v1 import coordinator_pb2 as pb


class Cached(NamedTuple):
    """Prompt tokens that did not have to be computed, by the tier that had them."""

    device: int = 0
    host: int = 0
    disk: int = 0
    store: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.disk + self.store

    @classmethod
    def of(cls, cached: pb.CachedTokens) -> Self:
        return cls(cached.device, cached.host, cached.disk, cached.store)


class PrefixBreak(NamedTuple):
    """The prompt repeats much of a recent one, but only after a change, where the cache hit had to end."""

    token: int  # the index of the first that differs
    lost_tokens: int  # that would have been hit without the change
    exact: bool  # or `token` is an estimate from the blocks' keys

    @classmethod
    def of(cls, message: pb.Summary | pb.Lease) -> Self | None:
        if not message.HasField("prefix_break"):
            return None
        return cls(message.prefix_break.token, message.prefix_break.lost_tokens, message.prefix_break.exact)


@dataclass(frozen=True, slots=True)
class Result:
    """A whole answer."""

    tokens: list[int]  # all that were generated, with the stop token if one ended it
    finish_reason: Literal["length", "stop"]
    request_id: str
    rank: int  # where it ended
    cached: Cached
    suspensions: int
    queued_s: float
    suspended_s: float
    logprobs: list[float] | None = None  # one for each token, if the request asks
    top_logprobs: list[dict[int, float]] | None = None  # for each token, by token id, the likeliest first
    prefix_break: PrefixBreak | None = None

    @classmethod
    def of(
        cls,
        tokens: list[int],
        summary: pb.Summary,
        logprobs: list[float] | None = None,
        top_logprobs: list[dict[int, float]] | None = None,
    ) -> Self:
        return cls(
            tokens,
            "stop" if summary.finish_reason == pb.FINISH_REASON_STOP else "length",
            summary.request_id,
            summary.rank,
            Cached.of(summary.cached),
            summary.suspensions,
            summary.queued_s,
            summary.suspended_s,
            logprobs,
            top_logprobs,
            PrefixBreak.of(summary),
        )


class Event(NamedTuple):
    tokens: list[int]  # new since the last event
    result: Result | None = None  # in the last event only
    logprobs: list[float] | None = None  # as in a Result, for this event's tokens
    top_logprobs: list[dict[int, float]] | None = None


def top_logprobs_of(logprobs: pb.Logprobs) -> list[dict[int, float]]:
    pairs = zip(logprobs.top_token_ids, logprobs.top_values, strict=True)
    top = len(logprobs.top_values) // len(logprobs.values)
    return [dict(islice(pairs, top)) for _ in logprobs.values]


class Hit(NamedTuple):
    rank: int
    cached: Cached


@dataclass(frozen=True, slots=True)
class Lease:
    """KV memory that is reserved on a rank, for a request that the caller sends to the engine itself."""

    id: int
    rank: int
    cached: Cached
    expires_in_s: float
    address: str  # of an engine behind a connector
    dp_rank: int  # within that engine
    cache_salt: str = ""  # pass it to that engine as cache_salt. It is empty for a hosted rank
    request_id: str = ""  # pass it to that engine as X-Request-Id
    session: str = ""  # as given to `admit`
    prefix_break: PrefixBreak | None = None
    stalled_s: float = 0.0  # for how long its rank has been silent, or has had requests and taken no step
    engine_gone: bool = False  # its engine has exited, so a request without an answer should go elsewhere

    @classmethod
    def of(cls, lease: pb.Lease) -> Self:
        return cls(
            id=lease.lease_id,
            rank=lease.rank,
            cached=Cached.of(lease.cached),
            expires_in_s=lease.expires_in_s,
            address=lease.address,
            dp_rank=lease.dp_rank,
            cache_salt=lease.cache_salt,
            request_id=lease.request_id,
            session=lease.session,
            prefix_break=PrefixBreak.of(lease),
            stalled_s=lease.stalled_s,
            engine_gone=lease.engine_gone,
        )

    def renewed(self, answer: pb.Lease) -> Self:
        return replace(self.of(answer), cache_salt=self.cache_salt)


def hits_of(response: pb.LookupResponse) -> list[Hit]:
    """The best rank first."""
    hits = (Hit(hit.rank, Cached.of(hit.cached)) for hit in response.hits)
    return sorted(hits, key=lambda hit: (-hit.cached.total, -hit.cached.device))
