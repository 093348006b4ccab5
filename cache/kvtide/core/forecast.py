"""Learning which blocks come back, from every request's keys. docs/caching.md has the reasoning."""

import math
from bisect import bisect
from typing import NamedTuple

import numpy as np

from kvtide.core import reuse
from kvtide.core.arrays import Floats, Ints
from kvtide.core.eviction import SHORT_ANSWER, EvictionPolicy, Stay
from kvtide.core.history import History
from kvtide.core.messages import Request

SIZES = (0.25, 0.5, 1.0, 2.0, 4.0)  # of the cache, at which the hit rate is estimated
TURNS = (1, 2, 3, 6)
NEW_TOKENS = (1536, 6144, 24576)
TRAITS = (2, len(TURNS) + 1, len(NEW_TOKENS) + 1, 2)  # known or new part, turn, new tokens, long or short answer
KINDS = math.prod(TRAITS)
MIN_BLOCKS = 8
MEMORY = 16  # lifetimes under LRU, over which evidence fades
MIN_MEMORY = 4000  # requests
LONGEST_STAY = 8  # lifetimes under LRU
FILL = 0.85  # of the cache that stays are planned for: to plan for too much is to evict blocks just before they return
MARGIN = 1.08  # by which the imagined cache must beat LRU: it changes its mind for free, and the real one cannot
GOLDEN = 0.618033988749895


class Visit(NamedTuple):
    """One request, as the history saw it."""

    stay: Stay
    prompt_tokens: int
    seen_tokens: int  # how far any earlier request went with it
    invalidated: bool  # since then
    history: History
    runs: list[tuple[int, int]]  # serial and kind


class Forecast:
    """Sorts each prompt's known part and its new part into kinds, and learns at what ages each kind comes back.

    Time is counted in requests. Beside the cache it follows two imagined ones, learned and LRU, at several sizes. They
    give the estimates, and unless the learned one is ahead every block gets the same stay, which is LRU.
    """

    def __init__(self, eviction: EvictionPolicy, block_size: int, cache_blocks: int = 0) -> None:
        self.epoch = 0  # what the tiers' clocks read when this one started
        self._eviction, self._block_size = eviction, block_size
        self._now, self._fitted, self._fit_at = 0, 0, 16
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        self.history = History(self._cache_blocks)
        self._fresh = np.zeros((KINDS, reuse.AGES))  # blocks that have come back since the last fit
        self._returns, self._exposure = np.zeros_like(self._fresh), np.zeros_like(self._fresh)
        self._weights = np.zeros(2)  # the sums of the returns' sizes, and of their squares
        self._kept = np.ones((2, len(SIZES), KINDS, reuse.AGES))  # by the LRU cache, and the learned one
        self._lead = 0.0  # of the learned cache over LRU, lately, in hits
        self._learning = False
        self._hits = np.zeros(len(SIZES))
        self._bonus = [[0] * KINDS] * 2  # if a request's lot is at least, or under, `_share`
        self._share = 0.0

    def resize(self, cache_blocks: int) -> None:
        """The history starts again if it would be over its allowance, or has become much too small."""
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        if not 0.9 <= self._cache_blocks / self.history.cache_blocks <= 1.5:
            self.history = History(self._cache_blocks)

    def catch_up(self, clock: int) -> None:
        """A tier may have been told the time by an earlier coordinator."""
        self.epoch = max(self.epoch, clock - self._now)

    def estimates(self) -> dict[float, float]:
        """The tokens that the imagined cache of each size would have hit so far."""
        hits = (self._hits + self._fresh_hits()[int(self._learning)]) * self._block_size
        return dict(zip(SIZES, hits.tolist(), strict=True))

    def begin(self, request: Request) -> Visit:
        """Learn from a request that is about to start. Follow with `end`."""
        self._now += 1
        if self._now >= self._fit_at:
            self._fit()
        history, keys = self.history, request.keys
        if not keys:
            return Visit(Stay(self.epoch + self._now), len(request.tokens), 0, False, history, [])
        recall = history.recall(keys)
        found = np.flatnonzero(recall.runs >= 0)
        known = seen = turn = 0
        invalidated = False
        if len(found):
            known = int(found[-1]) + 1
            seen, last = int(recall.blocks[known - 1]) + 1, recall.runs[known - 1]
            invalidated = bool(history.invalid[last])
            # To share a system prompt is not to carry a conversation on.
            turn = int(history.turns[last]) + 1 if 2 * seen > history.prompt_blocks[last] else 0
            self._came_back(recall.runs[found])
        new_tokens = (len(keys) - seen) * self._block_size
        head = 2 * (bisect(TURNS, turn) * TRAITS[2] + bisect(NEW_TOKENS, new_tokens))
        tail = head + KINDS // 2
        runs = [
            (history.open(recall, part, request.root, len(keys), turn, kind), kind)
            for part, kind in ((slice(known), head), (slice(known, None), tail))
        ]
        bonus = self._bonus[self._now * GOLDEN % 1 < self._share]
        tails = bonus[tail], bonus[tail + 1]
        if seen == len(keys):
            tails = min(tails[0], bonus[head]), min(tails[1], bonus[head + 1])
        heads = max(bonus[head], tails[0]), max(bonus[head + 1], tails[1])
        stay = Stay(self.epoch + self._now, seen, heads, tails)
        return Visit(stay, len(request.tokens), seen * self._block_size, invalidated, history, runs)

    def end(self, visit: Visit, generated: int) -> None:
        for serial, kind in visit.runs:
            visit.history.close(serial, self._now, kind + (generated < SHORT_ANSWER))

    def _came_back(self, runs: Ints) -> None:
        history = self.history
        starts = np.flatnonzero(np.append(True, runs[1:] != runs[:-1]))
        counts, runs = np.append(starts[1:], len(runs)) - starts, runs[starts]
        np.subtract.at(history.waiting, runs, counts.astype(np.int32))
        blocks = counts * float(history.one_in)
        np.add.at(self._fresh, (history.kinds[runs], reuse.bucket(self._now - history.ended[runs])), blocks)
        self._weights += blocks.sum(), blocks @ blocks

    def _fresh_hits(self) -> Floats:
        return self._kept.reshape(2, len(SIZES), -1) @ self._fresh.ravel()

    def _fit(self) -> None:
        history, elapsed, actual = self.history, self._now - self._fitted, SIZES.index(1)
        used = slice(history.opened + 1)
        cells = history.kinds[used] * reuse.AGES + reuse.bucket(self._now - history.ended[used])
        waiting = np.bincount(cells, history.waiting[used], self._fresh.size).reshape(KINDS, -1) * history.one_in
        hits = self._fresh_hits()
        self._hits += hits[int(self._learning)]
        self._lead += hits[1, actual] - MARGIN * hits[0, actual]
        self._returns += self._fresh
        self._exposure += waiting * elapsed
        self._fresh[:] = 0

        sizes = np.array(SIZES) * self._cache_blocks
        by_age = reuse.kept(-np.arange(reuse.AGES, dtype=float)[None], waiting.sum(axis=0), sizes)
        self._kept[:] = by_age
        full = waiting.sum() > self._cache_blocks
        lifetime = float(by_age[actual, 0] @ np.diff(reuse.EDGES)) if full else self._now
        self._bonus, self._learning = [[0] * KINDS] * 2, False
        if self._eviction == "learned" and self._returns.any():
            self._learn(waiting, sizes, lifetime, full=full)

        fading = math.exp(-elapsed / max(MIN_MEMORY, MEMORY * lifetime))
        for evidence in self._returns, self._exposure, self._weights:
            evidence *= fading
        self._lead *= fading**4
        self._fitted, self._fit_at = self._now, self._now + max(16, int(lifetime / 4), len(cells) // 256)

    def _learn(self, waiting: Floats, sizes: Floats, lifetime: float, *, full: bool) -> None:
        ages = int(np.flatnonzero(self._exposure.any(axis=0))[-1]) + 1
        returns, exposure = (values[:, :ages].reshape(*TRAITS, ages) for values in (self._returns, self._exposure))
        rates = reuse.hazards(returns, exposure, self._weights[1] / self._weights[0]).reshape(KINDS, ages)
        kept = reuse.kept(reuse.worth(rates), waiting[:, :ages], np.append(sizes, FILL * self._cache_blocks))
        self._kept[1, :, :, :ages] = kept[:-1]
        self._learning = self._lead > 0
        if full and self._learning:
            shares, widths = kept[-1], np.diff(reuse.EDGES[: ages + 1])
            stays = np.minimum([(shares == 1) @ widths, (shares > 0) @ widths], LONGEST_STAY * lifetime)
            self._bonus = (stays - lifetime).astype(np.int64).tolist()
            self._share = float(shares[shares < 1].max(initial=0))
