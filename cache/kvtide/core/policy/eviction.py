"""The interface of an eviction policy, and LRU. `eviction_policies.py` lists the policies by name.

Every tier evicts by LRU timestamp, counted in requests. A policy changes that order in one way: it gives each request
an eviction bonus, which is added to the timestamps of the request's blocks. An order that timestamps cannot express
needs an `Evictor`, of pages/eviction.py. Name a new policy in the Helm chart's values.schema.json too.
"""

from abc import ABC, abstractmethod
from bisect import bisect
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Floats
from kvtide.core.pages.eviction import SHORT_ANSWER, EvictionBonus
from kvtide.core.policy import reuse_model
from kvtide.core.policy.occupancy import Occupancy
from kvtide.core.policy.reuse_history import TAG_BYTES, ReuseHistory
from kvtide.core.protocol.request import Request

SIZES = (0.25, 0.5, 1.0, 2.0, 4.0)  # multiples of the cache's size, at which the hit rate is estimated
REAL_SIZE = SIZES.index(1)
MIN_BLOCKS = 8
REFIT_EVERY = (16, 1024)  # requests between refits: half an LRU lifetime, within these bounds
MAX_PACE, PACE_REQUESTS = 64, 32  # the second is how many requests the pace is a mean of

Bonus = tuple[int, int]  # in requests: after a long answer, and after a short one


class PromptFeatures(NamedTuple):
    """What a policy stores in the history with a prompt. Reuse is counted for each class of block."""

    turn: int = 0  # of the conversation
    sample_bucket: int = 0  # 0 to 255, the same for all turns of a conversation
    known_class: int = 0  # of the blocks that an earlier prompt had. Even: a short answer moves them to the next class
    new_class: int = 0  # of the other blocks, likewise


class PromptAccess(NamedTuple):
    """The result of `EvictionPolicy.begin`, to be passed to `found` and `end`."""

    eviction_bonus: EvictionBonus
    prompt_tokens: int
    seen_tokens: int  # the longest prefix that an earlier prompt had, cached or not
    history: ReuseHistory
    spans: list[tuple[int, int]]  # the serial and the class of each span that was added to the history
    reuses: list[tuple[int, int, int]]  # the class, the age bucket and the count of the blocks that it repeats
    invalidated: bool = False  # whether the seen prefix has been invalidated since


class EvictionPolicy(ABC):
    """Gives each request its eviction bonus, and estimates the hits of caches of other sizes.

    A new policy implements `_bonuses`. One that learns also overrides `_classify` and `_refit`. The estimates come from
    a shadow LRU cache, which holds no keys: it is the share of the blocks of each age that LRU keeps at each size.
    """

    classes = 2

    def __init__(self, block_size: int, cache_blocks: int = 0) -> None:
        self._block_size = block_size
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        self.history = ReuseHistory(self._cache_blocks)
        self._occupied = Occupancy()
        self._rooms = np.array(SIZES) * self._cache_blocks  # the blocks that are left for caching, at each size
        self._now = 0  # requests so far
        self._clock_offset = 0  # how far the tiers' clock is ahead of `_now`
        self.pace = 1.0  # by how much that clock advances for each of its requests, with those of other models
        self._all_requests = 0  # of all models, at its latest
        self._last_refit = 0
        self._next_refit = REFIT_EVERY[0]
        self._lifetime = 1.0  # for how many requests LRU keeps a block, at the real size
        self._reused = np.zeros((self.classes, reuse_model.AGES))  # blocks, since the last refit
        self._reused_squares = 0.0  # the sum of the squared sizes of those reuses, which gives their typical size
        self._found = 0.0  # how many of those blocks the real cache had
        self._wanted = 0  # all blocks of the prompts since then, but those that another request held
        self._shadow_lru = np.ones((len(SIZES), *self._reused.shape))
        self._lru_hits = np.zeros(len(SIZES))  # the shadow LRU cache's, in blocks, up to the last refit

    @property
    def clock(self) -> int:
        """The LRU timestamp of the latest request."""
        return self._clock_offset + self._now

    def begin(self, request: Request) -> PromptAccess:
        """Record a request that is about to start, and choose its eviction bonus."""
        self._now += 1
        if self._now >= self._next_refit:
            self._update_shadow_caches()
        history = self.history
        clock = self.clock
        blocks = len(request.keys)
        if not blocks:
            return PromptAccess(EvictionBonus(clock), len(request.tokens), 0, history, [], [])
        self._wanted += blocks
        tags = history.tags_of(request.keys)
        known = 0  # counts sampled blocks, unlike `seen`
        previous = None
        reuses = []
        for serial, samples in history.matches(tags):
            previous = history.take(serial, samples)
            known += samples
            age = bisect(reuse_model.LIMITS, self._now - history.ended[previous])
            reuses.append((history.classes[previous], age, samples * history.one_in))
        seen = history.prefix_blocks(request.keys, known)
        if previous is not None and blocks > seen > history.prompt_blocks[previous] - history.one_in:
            history.waiting[previous] = 0  # only its answer is left, which a prompt that goes on from it repeats
        features = self._classify(blocks, seen, previous)
        turn, bucket, known_class, new_class = features
        spans = []
        for part, class_ in (tags[: known * TAG_BYTES], known_class), (tags[known * TAG_BYTES :], new_class):
            if part:
                spans.append((history.add(part, blocks, turn, bucket, class_), class_))
        bonuses = self._bonuses(features, blocks, seen)
        if self.pace != 1:
            bonuses = self._in_clock_time(bonuses[0]), self._in_clock_time(bonuses[1])
        bonus = EvictionBonus(clock, seen, *bonuses, int(self.pace * self._lifetime))
        return PromptAccess(bonus, len(request.tokens), seen * self._block_size, history, spans, reuses)

    def found(self, access: PromptAccess, cached_tokens: int) -> None:
        """Record how much of the prompt the real cache had, on any rank.

        The shadow caches are credited only now too, so that the two are compared on the same requests. Blocks that
        another request holds are left out, since every cache has those.
        """
        held = 0
        for class_, age, blocks in access.reuses:
            if age == reuse_model.RUNNING_AGE:
                held += blocks
            else:
                self._reused[class_, age] += blocks
                self._reused_squares += blocks * blocks
        self._wanted -= held
        self._found += max(0, min(cached_tokens, access.seen_tokens) / self._block_size - held)

    def end(self, access: PromptAccess, generated: int) -> None:
        """Record that the request has finished. Its blocks age from now on, those of its answer with the last span."""
        answer_blocks = (access.prompt_tokens % self._block_size + generated) // self._block_size
        for serial, class_ in reversed(access.spans):
            access.history.finish(serial, self._now, class_ + 1 if generated < SHORT_ANSWER else class_, answer_blocks)
            answer_blocks = 0

    def resize(self, cache_blocks: int, occupied_blocks: int = 0) -> None:
        """Set the size of all tiers together, and how much of it cannot be used for caching just now.

        A history that is too large or too small starts again.
        """
        self._occupied.record(occupied_blocks)
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        if not 0.9 <= self._cache_blocks / self.history.cache_blocks <= 1.5:
            self.history = ReuseHistory(self._cache_blocks)

    def catch_up(self, clock: int) -> None:
        """Advance the clock to a tier's, which may hold timestamps from an earlier coordinator."""
        self._clock_offset = max(self._clock_offset, clock - self._now)

    def share_clock(self, clock: int, all_requests: int) -> None:
        """Allow for other models in the same tiers. Call it before `begin`, with their clock and all requests so far.

        The policy learns in its own requests, and the tiers age blocks by everyone's. So its bonuses are scaled.
        """
        self.catch_up(clock)
        if self._all_requests:
            self.pace += (min(MAX_PACE, all_requests - self._all_requests) - self.pace) / PACE_REQUESTS
        self._all_requests = all_requests

    def estimates(self) -> dict[float, float]:
        """The tokens that a cache of each of `SIZES` would have hit so far, beyond what running requests held."""
        hits = self._lru_hits + self._hits_since_refit(self._shadow_lru) + self._gain_over_lru()
        return dict(zip(SIZES, (hits * self._block_size).tolist(), strict=True))

    @abstractmethod
    def _bonuses(self, features: PromptFeatures, blocks: int, seen_blocks: int) -> tuple[Bonus, Bonus]:
        """The bonus of a prompt's first `seen_blocks`, and that of the rest, which must not be greater."""

    def _classify(self, blocks: int, seen_blocks: int, previous: int | None) -> PromptFeatures:
        """The features of a prompt. `previous` is the history's span that last had the end of its seen prefix."""
        return PromptFeatures()

    def _refit(self, waiting: Floats, lifetimes: Floats, next_shadow_lru: Floats) -> None:  # noqa: B027
        """Learn from the reuse since the last refit. `waiting` is [classes, ages]: the blocks not yet reused."""

    def _gain_over_lru(self) -> Floats:
        """How many more blocks than LRU this policy would have hit so far, at each of `SIZES`."""
        return np.zeros(len(SIZES))

    def _in_clock_time(self, bonus: Bonus) -> Bonus:
        return int(self.pace * bonus[0]), int(self.pace * bonus[1])

    def _hits_since_refit(self, shadow_cache: Floats) -> Floats:
        return shadow_cache.reshape(len(SIZES), -1) @ self._reused.ravel()

    def _update_shadow_caches(self) -> None:
        """Credit the shadow caches with the latest reuse, and work out what they keep until the next refit."""
        history = self.history
        used = slice(history.last_serial + 1)
        cells = np.searchsorted(reuse_model.LIMITS, self._now - np.asarray(history.ended[used]), "right")
        cells += np.asarray(history.classes[used]) * reuse_model.AGES
        waiting = np.bincount(cells, np.asarray(history.waiting[used]), self._reused.size).astype(np.float64)
        waiting = waiting.reshape(self._reused.shape) * history.one_in
        waiting[:, reuse_model.RUNNING_AGE] = 0  # these count as occupied

        self._occupied.end_period()
        sizes = self._rooms = np.maximum(MIN_BLOCKS, np.array(SIZES) * self._cache_blocks - self._occupied.mean)
        youngest_first = -np.arange(reuse_model.AGES, dtype=float)[None]
        by_age = reuse_model.kept(youngest_first, waiting.sum(axis=0), sizes)
        lifetimes = np.where(waiting.sum() > sizes, by_age[:, 0] @ np.diff(reuse_model.EDGES), self._now)
        self._lifetime = lifetimes.item(REAL_SIZE)
        self._refit(waiting, lifetimes, by_age)

        self._lru_hits += self._hits_since_refit(self._shadow_lru)
        self._shadow_lru[:] = by_age
        self._reused[:] = 0
        self._reused_squares = self._found = self._wanted = 0
        self._last_refit = self._now
        self._next_refit = self._now + max(int(np.clip(self._lifetime / 2, *REFIT_EVERY)), len(cells) // 256)


class LruEviction(EvictionPolicy):
    """Evicts the blocks that were released longest ago."""

    def _bonuses(self, features: PromptFeatures, blocks: int, seen_blocks: int) -> tuple[Bonus, Bonus]:
        return (0, 0), (0, 0)
