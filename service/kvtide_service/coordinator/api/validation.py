"""Turning a client's message into a request, or into INVALID_ARGUMENT. Nothing unchecked reaches a rank."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

import numpy as np

from kvtide.core.batch import MAX_TOP_LOGPROBS, Sampling
from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, digest
from kvtide.core.protocol.connector import ModelInfo
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.request import MAX_STOP_TOKENS, Request, new_request, with_generated
from kvtide.core.protocol.shifts import shift_range
from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import invalid
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.limits import MAX_NAME_BYTES, MAX_NEW_TOKENS
from kvtide_service.net.wire import RankHello
from kvtide_service.tracing import TraceContext, trace_context


def short_identity(key: Key) -> str:
    """Return the form in which callers see a key of weights or of a tokenizer."""
    return key[:8].hex()


def within(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:  # also refuses NaN
        raise invalid(f"{name} is {value:,}, and must be from {least:,} to {most:,}.")


def check_name(name: str, value: str) -> None:
    if (size := len(value.encode())) > MAX_NAME_BYTES:
        raise invalid(f"{name} has {size:,} bytes, and the limit is {MAX_NAME_BYTES}.")


def trace_of(trace: pb.TraceContext, metadata: Iterable[tuple[str, str]] = ()) -> TraceContext:
    """Return the span that a request names, or else the one in its call's metadata."""
    if not trace.traceparent:
        return trace_context(dict(metadata))
    return trace_context({"traceparent": trace.traceparent, "tracestate": trace.tracestate})


def salt_in_keys(core: Coordinator, tenant: str, salt: str) -> str:
    """Behind a connector it is the salt that the engine is to be given, since the connector hashes that."""
    check_name("salt", salt)
    return core.key_states.cache_salt(tenant, salt) if core.config.secret and tenant != OPERATOR else salt


@lru_cache(maxsize=256)
def tokenizer_identity(tokenizer: bytes, vocab_size: int) -> str:
    """A model that comes with no tokenizer is known by the size of its vocabulary."""
    return short_identity(tokenizer or digest(b"%d" % vocab_size))


def tokenizer_of(version: ModelInfo) -> str:
    return tokenizer_identity(version.tokenizer, version.paging.vocab_size)


@dataclass(slots=True)
class Rules:
    """Checks a client's messages against a served model, and makes requests of them."""

    core: Coordinator
    model: ServedModel
    hosted: RankHello | None = None  # of its first rank, unless its engines are behind connectors
    reuse: bool = True

    @property
    def layout(self) -> Layout:
        return self.model.footprint.layout

    @property
    def max_seq_len(self) -> int:
        return max((one.paging.max_seq_len for one in self.model.versions), default=self.layout.max_seq_len)

    def tokenizer_identity(self, rank: RankView | None = None) -> str:
        return tokenizer_identity((rank and rank.tokenizer) or self.model.tokenizer, self.layout.vocab_size)

    def tokenizer_named(self, prompt: pb.Prompt) -> bytes:
        """Return the digest of the tokenizer that a prompt says it comes from, which some version must have."""
        if not prompt.tokenizer:
            return b""
        if prompt.tokenizer == self.tokenizer_identity():
            return self.model.tokenizer
        for version in self.model.versions:
            if prompt.tokenizer == tokenizer_of(version):
                return version.tokenizer
        raise invalid(
            "the service now runs a model with another tokenizer, and would misread this prompt. "
            "Call Describe again, and load the tokenizer of the model that it names."
        )

    def weights_identity(self) -> str:
        return short_identity((self.hosted.weights if self.hosted else b"") or self.model.model_key)

    def scope(self, tenant: str, prompt: pb.Prompt) -> Scope:
        """Every key descends from the tenant's name, so no prompt or salt arrives at another tenant's keys."""
        check_name("adapter", prompt.adapter)
        if self.hosted and prompt.adapter:
            raise invalid(
                "adapter is set, but a hosted engine applies no adapters, so the answer would be the base model's. "
                "To keep prompts' KV apart, set salt."
            )
        model, salt = self.model, salt_in_keys(self.core, tenant, prompt.salt)
        weights = model.model_key, model.adapters.get(prompt.adapter, b"")
        return Scope(tenant, salt, prompt.adapter, *weights, "" if self.hosted else model.name)

    def hashed(self, tenant: str, prompt: pb.Prompt) -> tuple[Scope, Request]:
        """Return the keys of a prompt, for a call that generates nothing."""
        scope = self.scope(tenant, prompt)
        return scope, self.request(0, scope, self.tokens(prompt), 1)

    def hashed_for_ranks(self, tenant: str, prompt: pb.Prompt) -> dict[Key | None, tuple[Request, Footprint]]:
        """Hash a prompt for each `RankView.model_key`, that is, for each version that has a rank."""
        scope, tokens = self.scope(tenant, prompt), self.tokens(prompt)
        footprints = {rank.model_key: rank.footprint for rank in self.model.ranks.all.values()}
        return {
            key: (self.request(0, scope._replace(model=key or scope.model), tokens, 1, footprint), footprint)
            for key, footprint in (footprints or {None: self.model.footprint}).items()
        }

    def request(
        self, handle: int, scope: Scope, tokens: Tokens, max_new_tokens: int, footprint: Footprint | None = None
    ) -> Request:
        within("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
        root, block_size = self.core.epochs.root(scope), (footprint or self.model.footprint).block_size
        request = new_request(handle, tokens, max_new_tokens, root, block_size, reuse=self.reuse)
        return request._replace(label=self.core.epochs.label(scope))

    def generation(self, handle: int, scope: Scope, message: pb.GenerateRequest, request_id: str) -> Request:
        tokens = self.tokens(message.prompt)
        within("top_k", message.top_k, -1, math.inf)
        top_k = min(max(message.top_k, 0), self.layout.vocab_size)
        within("timeout_s", message.timeout_s, 0, math.inf)
        within("start_timeout_s", message.start_timeout_s, 0, math.inf)
        if message.timeout_s and message.start_timeout_s:
            raise invalid("the request has both timeout_s and start_timeout_s. Set one.")
        within("temperature", message.temperature, 0, 1e6)
        within("top_p", top_p := message.top_p if message.HasField("top_p") else 1.0, 1e-9, 1)
        most = min(
            message.max_new_tokens, MAX_NEW_TOKENS if message.HasField("shift_keep") else self.layout.max_seq_len
        )
        within("the number of tokens received", len(message.received), 0, most * message.resend)
        eos = self.hosted.eos_tokens if self.hosted and not message.ignore_eos else ()
        within("the number of stop tokens", len(message.stop_tokens), 0, MAX_STOP_TOKENS - len(eos))
        self._tokens("stop_tokens", message.stop_tokens)
        if self.hosted and self.hosted.cannot_seed and message.HasField("seed") and message.temperature:
            raise invalid(self.hosted.cannot_seed)
        seed = message.seed if message.HasField("seed") else int.from_bytes(sha256(request_id.encode()).digest()[:8])
        logprobs = self._logprobs(message.logprobs) if message.HasField("logprobs") else None
        request = self.request(handle, scope, tokens, message.max_new_tokens)._replace(
            stop_tokens=(*eos, *message.stop_tokens),
            sampling=Sampling(message.temperature, top_k, top_p, seed, logprobs, message.HasField("seed")),
            keep=self._keep(message.shift_keep) if message.HasField("shift_keep") else None,
        )
        return (
            with_generated(request, self._tokens("received", message.received), self.layout)
            if message.received
            else request
        )

    def tokens(self, prompt: pb.Prompt, *, any_tokenizer: bool = False) -> Tokens:
        if not any_tokenizer:
            self.tokenizer_named(prompt)
        packed = prompt.packed_tokens
        if packed and prompt.token_ids:
            raise invalid("the prompt has both token_ids and packed_tokens. Set one.")
        if len(packed) % 4:
            raise invalid(f"packed_tokens has {len(packed):,} bytes, which is not four for each token.")
        if not (length := len(packed) // 4 + len(prompt.token_ids)):
            raise invalid("the prompt's length is 0. Send at least one token.")
        if length > self.max_seq_len:
            raise invalid(
                f"the prompt's {length:,} tokens do not fit the context of {self.max_seq_len:,}. "
                "Shorten it or raise --max-seq-len."
            )
        return self._tokens("the prompt", np.frombuffer(packed, "<u4") if packed else prompt.token_ids)

    def _tokens(self, name: str, values: Sequence[int] | Tokens) -> Tokens:
        tokens = np.asarray(values, np.uint32)
        if len(tokens) and tokens.max() >= self.model.vocab_size:
            at = int((tokens >= self.model.vocab_size).argmax())
            raise invalid(f"token {at:,} of {name} is outside the vocabulary of {self.model.vocab_size:,}.")
        return tokens

    def _logprobs(self, top: int) -> int:
        if self.hosted and not self.hosted.gives_logprobs:
            raise invalid(
                "logprobs is set, but the service's engine gives none. "
                "Leave it unset, or serve an engine that sets Hosted.gives_logprobs."
            )
        within("logprobs", top, 0, min(MAX_TOP_LOGPROBS, self.layout.vocab_size))
        return top

    def _keep(self, keep: int) -> int:
        if self.hosted and self.hosted.cannot_shift:
            raise invalid(self.hosted.cannot_shift)
        try:
            shift_range(self.layout, keep)
        except InputError as error:
            raise invalid(str(error)) from None
        return keep
