"""One request of a trace, and the synthetic tokens of its prompt."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.core.pages.arrays import NO_INTS, Ints, Tokens, spans
from kvtide.core.pages.keys import Key

_ZERO = np.zeros(1, np.int64)


class TraceBlocks(NamedTuple):
    """A prompt's leading blocks, by id. Within one scope, equal ids are equal tokens.

    Ids are kept as runs of consecutive numbers, since WEKA's trace has 94 million of them in few runs.
    """

    scope: int = 0
    block_tokens: int = 1
    run_starts: Ints = NO_INTS
    run_lengths: Ints = NO_INTS

    @classmethod
    def of(cls, ids: Ints, block_tokens: int, scope: int = 0) -> "TraceBlocks":
        firsts = np.flatnonzero(np.diff(ids, prepend=ids[:1]) != 1)
        return cls(scope, block_tokens, ids[firsts], np.diff(firsts, append=len(ids)))


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One request. Traces publish no text, so its tokens are made on demand."""

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    serial: int = 0  # its place in the trace, which seeds the tokens that it shares with no other request
    prefix: TraceBlocks = field(default=TraceBlocks(), compare=False, repr=False)
    conversation: int | None = None  # shared by the turns that one agent sends
    think_s: float = 0.0  # how long its agent waits after the answer before it

    def prompt(self, vocab_size: int) -> Tokens:
        """[prompt_tokens] token ids: the blocks that the trace names, then tokens of its own."""
        scope, block_tokens, starts, lengths = self.prefix
        named = _noise(2 * scope, spans(starts, lengths), block_tokens)[: self.prompt_tokens]
        own = _noise(2 * self.serial + 1, _ZERO, self.prompt_tokens - len(named))
        return (np.concatenate([named, own]) % np.uint64(vocab_size)).astype(np.uint32)

    def keys(self, block_size: int) -> list[Key]:
        """Cheap substitutes for the keys of the full blocks, equal where the real keys are. No tokens are made."""
        scope, block_tokens, starts, lengths = self.prefix
        named = _noise(2 * scope, spans(starts, lengths), 1)
        chained = np.append(named, _noise(2 * self.serial + 1, _ZERO, 1)).cumsum()
        ends = np.arange(block_size - 1, self.prompt_tokens, block_size)
        ids = chained[np.minimum(ends // block_tokens, len(chained) - 1)] + ends.astype(np.uint64)
        keys: list[Key] = _noise(0, ids.view(np.int64), 4).view("V32").tolist()
        return keys


def _noise(stream: int, ids: Ints, length: int) -> NDArray[np.uint64]:
    """[len(ids) * length] random numbers, each a function of only the stream, its id and its place after that id."""
    seeds = _mix(_mix(np.array([stream], np.uint64)) + ids.view(np.uint64))
    return _mix(np.add.outer(seeds, np.arange(length, dtype=np.uint64))).ravel()


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))
