"""A request: making one, judging whether it can ever fit, and resuming it from its tokens alone."""

from typing import Literal, NamedTuple

import numpy as np

from kvtide.core.batch import Sampling
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.footprint import UNBOUNDED
from kvtide.core.pages.keys import Key, chain
from kvtide.core.protocol.shifts import shift_range
from kvtide.layout.groups import Layout

MAX_STOP_TOKENS = 16
TRIAL_TOKENS = 4  # that a suspected request must generate, to show that it is not what makes ranks fail

Cause = Literal[
    "batch",
    "device",
    "projection",
    "pace",
    "suspended",
    "prefix",
    "staging",
    "queue",
    "conversations",
    "paused",
    "rank",
]
FinishReason = Literal["length", "stop"]


class Request(NamedTuple):
    """All that any rank needs to carry a request on."""

    handle: int
    tokens: Tokens  # the prompt, and what has been generated
    left: int  # tokens still to generate, at most
    root: Key
    keys: list[Key]  # of the first blocks of `tokens`
    private_from: int = UNBOUNDED  # the first block that nobody else may hit
    stop_tokens: tuple[int, ...] = ()  # with none, `left` is exact
    sampling: Sampling = Sampling()
    generated: int = 0
    computed: int = 0  # tokens that had KV when it was suspended
    keep: int | None = None  # if set, a full context is shifted, and this many leading tokens stay
    discarded: int = 0  # tokens that shifts have dropped
    eviction_bonus: EvictionBonus = EvictionBonus()
    label: int = 0  # for its pages

    @property
    def demand(self) -> int:
        """One number by which to call a request larger or smaller: its length now, plus its length at the end."""
        return 2 * len(self.tokens) + self.left

    @property
    def stopped(self) -> bool:
        return self.generated > 0 and self.tokens[-1] in self.stop_tokens

    def peak_tokens(self, layout: Layout) -> int:
        tokens = len(self.tokens) + self.left
        return tokens if self.keep is None else min(tokens, layout.max_seq_len)

    def is_endless(self, layout: Layout) -> bool:
        """Whether it may run on past the context, which bounds every other request's length."""
        return self.keep is not None and self.discarded + len(self.tokens) + self.left > layout.max_seq_len


class WaitReason(NamedTuple):
    """Why a request cannot start. The numbers' unit depends on the cause."""

    cause: Cause
    needed: int = 0
    available: int = 0

    def explain(self) -> str:
        needed, available = f"{self.needed:,}", f"{self.available:,}"
        return {
            "batch": f"the batch is full, at {available} sequences",
            "device": f"it needs {needed} bytes of the pool, and {available} are not reserved",
            "projection": f"the sequences would grow to {needed} bytes, and the tiers can take {available}",
            "pace": f"starts are being spread out, and the next is {needed} steps away",
            "suspended": f"{needed} suspended sequences resume first",
            "prefix": "another request is computing its prefix",
            "staging": "its prefix is on its way from disk or from another node",
            "queue": f"{needed} requests are ahead of it",
            "conversations": f"it would evict the KV of conversations under way: it needs {needed} tokens "
            f"of the cache, and they leave {available}",
            "paused": "it was suspended on request, until Resume",
            "rank": f"it needs a rank that holds {needed} tokens, and the largest that takes requests holds {available}"
            if self.needed
            else "no rank takes requests now, or none has answered",
        }[self.cause]


def new_request(
    handle: int, prompt: Tokens, max_new_tokens: int, root: Key, block_size: int, *, reuse: bool
) -> Request:
    """The one place where a prompt is hashed."""
    keys = chain(root, prompt, block_size) if reuse else []
    return Request(handle, prompt, max_new_tokens, root, keys, UNBOUNDED if reuse else 0)


def check_fits(request: Request, layout: Layout, rank: int, max_tokens: int) -> str | None:
    """Why the request can never run on this rank, if so."""
    tokens = request.peak_tokens(layout)
    cannot_shift = request.keep is not None and len(request.tokens) >= layout.max_seq_len + bool(request.generated)
    exceeds_context = tokens > layout.max_seq_len or cannot_shift
    if tokens <= max_tokens and not exceeds_context:
        return None
    asked = f"{tokens:,} tokens ({len(request.tokens):,} of prompt)"
    if exceeds_context:
        return (
            f"{asked} do not fit the context of {layout.max_seq_len:,}. "
            "Shorten the prompt, lower max_new_tokens or raise --max-seq-len."
        )
    return (
        f"rank {rank} cannot fit {asked}: its pool holds {max_tokens:,}. Lower max_new_tokens or raise --device-tokens."
    )


def with_generated(request: Request, generated: Tokens, layout: Layout) -> Request:
    """The request after all these tokens, of which it may have some already. Its KV is whatever a look-up finds."""
    new = generated[request.generated :]
    tokens, keys = np.concatenate([request.tokens, new]), request.keys
    if request.keep is not None and len(tokens) > layout.max_seq_len:
        start, end = shift_range(layout, request.keep)
        dropped = -(-(len(tokens) - layout.max_seq_len) // (end - start)) * (end - start)
        tokens, keys = np.delete(tokens, slice(start, start + dropped)), keys[: start // layout.block_size]
        private_from = min(request.private_from, start // layout.block_size)
        request = request._replace(discarded=request.discarded + dropped, private_from=private_from)
    public = tokens[len(keys) * layout.block_size : request.private_from * layout.block_size]
    keys = keys + chain(keys[-1] if keys else request.root, public, layout.block_size)
    return request._replace(
        tokens=tokens, keys=keys, left=request.left - len(new), generated=len(generated), computed=0
    )
