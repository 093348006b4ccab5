"""What the coordinator remembers of one tenant's recent prompts, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtide.core.coordinator.fingerprints import Fingerprints
from kvtide.core.coordinator.request_state import PrefixBreak
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.request import Request

SAMPLES = 12  # of a prompt's fingerprints that are kept. One that has grown keeps up to twice as many
LOOSE_END = 64  # a next turn need not repeat this many last tokens, since chat templates rewrite them


class Sample(NamedTuple):
    position: int
    fingerprint: int
    key: Key  # of the block that has this position


@dataclass(slots=True, eq=False)
class Prompt:
    """The latest prompt of a conversation."""

    root: Key
    label: int
    tokens: Tokens  # all of them, or only the first once memory is short
    sampled_tokens: int  # where the part begins that is yet to be fingerprinted
    length: int = 0
    key: Key = b""  # of its last block before the loose end. A prompt that has this key continues it
    key_tokens: int = 0  # the end of that block
    # The fields of its samples, in order of position. Most prompts are never compared, so these stay in columns.
    positions: list[int] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)
    sample_keys: list[Key] = field(default_factory=list)
    lease_break: PrefixBreak | None = None  # if it came with a lease, for the request that follows

    @property
    def samples(self) -> Iterator[Sample]:
        return map(Sample, self.positions, self.fingerprints, self.sample_keys)


class RecentPrompts:
    """Prompts, found by a key or by a fingerprint. Both descend from the root, so a scope finds only its own."""

    def __init__(self, max_prompts: int, max_tokens: int) -> None:
        self.tokens = 0  # that all prompts keep
        self._max_prompts = max_prompts
        self._max_tokens = max_tokens
        self._by_key: dict[Key, Prompt] = {}  # the oldest first
        self._by_fingerprint: dict[int, Prompt] = {}  # the latest to have each

    def __len__(self) -> int:
        return len(self._by_key)

    def continued_by(self, keys: list[Key]) -> Prompt | None:
        """Return the longest prompt that these keys continue."""
        return next(filter(None, map(self._by_key.get, reversed(keys))), None)

    def sharing(self, fingerprints: list[int]) -> Iterable[Prompt]:
        """Return the prompts that have any of these fingerprints, starting from the last fingerprint."""
        return dict.fromkeys(filter(None, map(self._by_fingerprint.get, reversed(fingerprints))))

    def put(self, prompt: Prompt, request: Request, block_size: int) -> None:
        """Record a request as the latest of the conversation that `prompt` stands for, which may be a new one."""
        if self._by_key.pop(prompt.key, None):
            self.tokens -= len(prompt.tokens)
        blocks = max(1, min(len(request.keys), (len(request.tokens) - LOOSE_END) // block_size))
        prompt.tokens = request.tokens
        prompt.length = len(request.tokens)
        prompt.key = request.keys[blocks - 1]
        prompt.key_tokens = blocks * block_size
        if other := self._by_key.get(prompt.key):
            self.remove(other)
        self._by_key[prompt.key] = prompt
        self.tokens += prompt.length
        if len(self._by_key) > self._max_prompts or self.tokens > self._max_tokens:
            self._shrink()

    def sample(self, prompt: Prompt, new: Fingerprints, keys: list[Key], block_size: int) -> None:
        """Keep a few of the fingerprints of a prompt's new part, evenly spaced, and always the last."""
        end = len(keys) * block_size
        first = prompt.positions[0] if prompt.positions else prompt.sampled_tokens
        step = 1 + len(new.values) * (end - first) // (SAMPLES * (end - prompt.sampled_tokens))
        chosen = slice((len(new.values) - 1) % step, None, step)
        positions, values = new.positions[chosen].tolist(), new.values[chosen]
        prompt.positions += positions
        prompt.fingerprints += values
        prompt.sample_keys += [keys[position // block_size] for position in positions]
        prompt.sampled_tokens = end
        self._by_fingerprint.update(dict.fromkeys(values, prompt))
        if len(prompt.positions) > 2 * SAMPLES:
            self._unindex(prompt, prompt.fingerprints[1:-1:2])
            del prompt.positions[1:-1:2], prompt.fingerprints[1:-1:2], prompt.sample_keys[1:-1:2]

    def remove(self, prompt: Prompt) -> None:
        del self._by_key[prompt.key]
        self.tokens -= len(prompt.tokens)
        self._unindex(prompt, prompt.fingerprints)

    def forget(self, covers: Callable[[int], bool]) -> None:
        """Remove the prompts whose labels are covered."""
        for prompt in [prompt for prompt in self._by_key.values() if covers(prompt.label)]:
            self.remove(prompt)

    def _unindex(self, prompt: Prompt, fingerprints: list[int]) -> None:
        for fingerprint in fingerprints:
            if self._by_fingerprint.get(fingerprint) is prompt:
                del self._by_fingerprint[fingerprint]

    def _shrink(self) -> None:
        """Get well within both limits, so that this is seldom needed. Most breaks are early, so starts are kept."""
        prompts = self._in_turns()
        kept = self._max_prompts * 7 // 8
        for prompt in prompts[kept:]:
            self.remove(prompt)
        del prompts[kept:]
        room = self._max_tokens // 2  # for whole prompts
        start_tokens = self._max_tokens // 4 // len(prompts)
        for prompt in prompts:
            if len(prompt.tokens) <= room:
                room -= len(prompt.tokens)
            elif len(prompt.tokens) > start_tokens:
                self.tokens -= len(prompt.tokens) - start_tokens
                prompt.tokens = prompt.tokens[:start_tokens].copy()

    def _in_turns(self) -> list[Prompt]:
        """Return each scope's newest prompt, then each one's second newest, and so on. So a busy salt loses its own."""
        counts = Counter[Key]()
        turns = {}
        for prompt in reversed(self._by_key.values()):
            turns[prompt] = counts[prompt.root]
            counts[prompt.root] += 1
        return sorted(turns, key=turns.__getitem__)
