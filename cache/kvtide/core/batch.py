"""The input and the result of an engine's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, Tokens, spans
from kvtide.core.pages.pool import ABSENT
from kvtide.layout.groups import Layout

MAX_TOP_LOGPROBS = 20  # vLLM's default limit, and OpenAI's
LOGPROB = np.dtype([("token", "<u4"), ("logprob", "<f4")])
Logprobs = NDArray[np.void]  # of LOGPROB, as [tokens, 1 + top]: the sampled token, then the likeliest in order


class Sampling(NamedTuple):
    """How to pick a token. The choice depends only on the logits, these settings and the token's position."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None  # if set, report each token's logprob, and those of this many likeliest tokens
    seed_given: bool = True  # if not, an engine may use random numbers of its own


@dataclass(slots=True)
class Batch:
    """One step's work: `n` sequences, each with some new tokens whose KV the engine must write.

    The fields from `history` on are the core's own state. Read them during `forward` only.
    """

    rows: Ints  # [n]
    starts: Ints  # [n] tokens whose KV is in the pool already
    counts: Ints  # [n] new tokens, at least 1
    samples: Flags  # [n] whether the new tokens end the sequence, so that its next token is wanted
    drafts: Ints  # [n] positions after the new tokens that have pages, for draft tokens
    layout: Layout
    history: Tokens  # [rows, tokens]
    sampling: Sequence[Sampling]  # [rows]
    tables: Ints  # [groups, rows, blocks] page ids
    offsets: Ints  # [page ids] where each page lies in the pool
    discarded: Ints | None = None  # [rows] tokens that context shifts have dropped
    # For an engine that keeps each sequence's tokens and table from step to step:
    lengths: Ints = field(default_factory=NO_INTS.view)  # [rows] tokens in `history`
    sequence_ids: Ints = field(default_factory=NO_INTS.view)  # [rows] changes when the row gets another sequence
    table_edits: Ints = field(default_factory=NO_INTS.view)  # [rows] changes when a full block gets another page
    # [rows] With async scheduling: the row's new token is the one that the last step samples, and is not in `history`.
    placeholders: Flags | None = None
    number: int = 0  # counts the rank's batches
    wants_logprobs: bool = False  # if not, no sequence's `sampling` asks for them

    def positions(self) -> Ints:
        """Return the position of each new token, sequence after sequence, as [sum of counts]."""
        return spans(self.starts, self.counts)

    def input_ids(self) -> Tokens:
        """Return the new tokens, as [sum of counts]."""
        return self.history[self.rows.repeat(self.counts), self.positions()]

    def locate(self, group: int, rows: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """Return the number of the page that holds each of these tokens, and the token's place in it.

        The arguments broadcast. A position that has slid out of the group's window has no page: do not read it.
        """
        blocks, places = np.divmod(positions, self.layout.block_size)
        return self.offsets[self.tables[group, rows, blocks]] // self.layout.page_bytes[group], places

    def block_table(self, group: int) -> Ints:
        """Return each sequence's page numbers up to its new tokens, as [n, blocks].

        A block without a page gets the sequence's last page, so that no entry points at another group's bytes.
        """
        last = (self.starts + self.counts - 1) // self.layout.block_size
        pages = self.tables[group, self.rows, : last.max() + 1]
        pages = np.where(pages == ABSENT, np.take_along_axis(pages, last[:, None], 1), pages)
        return self.offsets[pages] // self.layout.page_bytes[group]

    def select(self, chosen: Flags) -> "Batch":
        names = "rows", "starts", "counts", "samples", "drafts"
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})


class Sampled(NamedTuple):
    """The tokens that a step produced, for each sequence of the batch.

    A sequence in mid-prompt yields none. Any other yields its accepted drafts, whose KV is written, and then one
    token whose KV is not.
    """

    counts: Ints  # [n]
    tokens: Tokens  # [sum of counts]
    # [sum of counts, 1 + top], if a sequence asks. What goes beyond a sequence's `Sampling.logprobs` is ignored.
    logprobs: Logprobs | None = None

    def select(self, chosen: Flags) -> "Sampled":
        """Return the results of some of the batch's sequences."""
        kept = chosen.repeat(self.counts)
        return Sampled(self.counts[chosen], self.tokens[kept], None if self.logprobs is None else self.logprobs[kept])


def pack_logprobs(tokens: ArrayLike, values: ArrayLike) -> Logprobs:
    """Join token ids and their logprobs, both [tokens, 1 + top], as vLLM's sampler returns them."""
    logprobs = np.empty(np.shape(tokens), LOGPROB)
    logprobs["token"] = tokens
    logprobs["logprob"] = values
    return logprobs
