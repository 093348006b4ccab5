"""Learning which blocks come back, from every request's keys. docs/caching.md has the reasoning."""

import math
from bisect import bisect
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Floats
from kvtide.core.pages.eviction import SHORT_ANSWER, EvictionBonus, EvictionPolicy
from kvtide.core.policy import reuse_model
from kvtide.core.policy.reuse_history import MAX_SERIAL, ReuseHistory
from kvtide.core.protocol.request import Request

SIZES = (0.25, 0.5, 1.0, 2.0, 4.0)  # of the cache, at which the hit rate is estimated
ACTUAL = SIZES.index(1)
TURNS = (1, 2, 3, 6)
NEW_TOKENS = (2560,)
LONG_GAP = 0.75  # lifetimes under LRU, since the turn before
# Known or new part, turn, gap, new tokens, long or short answer.
TRAITS = (2, len(TURNS) + 1, 2, len(NEW_TOKENS) + 1, 2)
KINDS = math.prod(TRAITS)
MIN_BLOCKS = 8
FIT_EVERY = (16, 1024)  # requests: half a lifetime under LRU, within these
# Lifetimes under LRU, and at least so many requests, over which evidence fades, and the score against LRU.
MEMORY, MIN_MEMORY = 16, 4000
RECENT, MIN_RECENT = 8, 200
WARM_UP = 3  # lifetimes under LRU. Sooner than that, nothing is known of the blocks that come back late
LONGEST_STAY = 12  # lifetimes under LRU, which is as far as the history reaches
UNSEEN_AGES = 2  # buckets, by which a stay may pass the greatest age that its kind has been seen at
FILL = 0.9  # of the cache that stays are planned for: to plan for too much is to evict blocks just before they return
# By how much the imagined cache must beat LRU for stays to begin, and to go on. It changes its mind for free, and the
# real one pays for every change.
MARGINS = (1.08, 1.0)
# The traffic has changed if, between two fits, LRU would have hit so many returns and the real cache under this share.
COLLAPSE_SHARE, COLLAPSE_RETURNS = 0.5, 8
SCATTER = 159  # 256 over the golden ratio, which spreads successive lots evenly


class PromptAccess(NamedTuple):
    """One request, as the history saw it."""

    eviction_bonus: EvictionBonus
    prompt_tokens: int
    seen_tokens: int  # how far any earlier request went with it
    history: ReuseHistory
    runs: list[tuple[int, int]]  # serial and kind
    invalidated: bool = False  # since it was seen


class LearnedEviction:
    """Sorts each prompt's known part and its new part into kinds, and learns at what ages each kind comes back.

    Time is counted in requests. Beside the cache it follows two imagined ones, learned and LRU, at several sizes. They
    give the estimates. Unless the learned one is ahead at the real size, every block gets the same stay, which is LRU.
    """

    def __init__(self, eviction: EvictionPolicy, block_size: int, cache_blocks: int = 0) -> None:
        self.epoch = 0  # how far the tiers' clocks are ahead of this one
        self.bonus = [[0] * KINDS] * 2  # each kind's stay: for those that lose the draw, and those that win
        self._eviction, self._block_size = eviction, block_size
        self._now, self._fitted, self._fit_at = 0, 0, FIT_EVERY[0]
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        self.history = ReuseHistory(self._cache_blocks)
        self._fresh = np.zeros((KINDS, reuse_model.AGES))  # blocks that have come back since the last fit
        self._returns, self._exposure = np.zeros_like(self._fresh), np.zeros_like(self._fresh)
        self._returning = 0.0  # blocks for each request, lately
        self._squares = 0.0  # of the returns' sizes, by which to tell the size of a typical one
        self._fresh_squares = 0.0  # the same since the last fit
        self._kept = np.ones((2, len(SIZES), KINDS, reuse_model.AGES))  # by the LRU cache, and the learned one
        self._recent = np.zeros((2, len(SIZES)))  # their hits, lately
        self._lifetime = 1.0  # for how long LRU keeps a block, at the real size
        self._found = 0.0  # blocks that the real cache has had, since the last fit
        self._record = np.zeros(2)  # the real cache's hits and the learned one's, while stays were given
        self._learning = np.zeros(len(SIZES), np.bool_)  # whether a cache of each size would give stays
        self._hits = np.zeros((2, len(SIZES)))  # so far: under LRU, and what stays have added to that
        self._real_lead = 0.0  # what they have added in the real cache
        self._stays_end = 0  # when the last of those that have been given runs out
        self._share = 0.0  # of the kind that fits only in part, for which conversations draw lots

    def resize(self, cache_blocks: int) -> None:
        """The history starts again if it would be over its allowance, has become much too small, or is used up."""
        self._cache_blocks = max(MIN_BLOCKS, cache_blocks)
        if not 0.9 <= self._cache_blocks / self.history.cache_blocks <= 1.5 or self.history.opened > MAX_SERIAL:
            self.history = ReuseHistory(self._cache_blocks)

    def catch_up(self, clock: int) -> None:
        """A tier may have been told the time by an earlier coordinator."""
        self.epoch = max(self.epoch, clock - self._now)

    def estimates(self) -> dict[float, float]:
        """The tokens that a cache of each size would have hit so far.

        An imagined cache changes its mind for free, so its lead over LRU is discounted as the real one's was.
        """
        (lru, lead), real_lead = self._totals(self._fresh_hits())
        came_true = np.clip((real_lead + self._cache_blocks) / (max(0, lead[ACTUAL]) + self._cache_blocks), 0, 1)
        gains = came_true * lead
        gains[ACTUAL] = min(gains[ACTUAL], max(0, real_lead))
        return dict(zip(SIZES, ((lru + gains) * self._block_size).tolist(), strict=True))

    def begin(self, request: Request) -> PromptAccess:
        """Learn from a request that is about to start. Follow with `end`."""
        self._now += 1
        if self._now >= self._fit_at:
            self._fit()
        history, keys = self.history, request.keys
        if not keys:
            return PromptAccess(EvictionBonus(self.epoch + self._now), len(request.tokens), 0, history, [])
        recall = history.recall(keys)
        known = seen = turn = gap = 0
        lot = self._now * SCATTER % 256
        for start, known, last in history.stretches(recall):
            self._came_back(last, known - start)
        if known:
            seen = recall.blocks.item(known - 1) + 1
            # To share a system prompt is not to carry a conversation on.
            if 2 * seen > history.prompt_blocks.item(last):
                turn, lot = history.turns.item(last) + 1, history.lots.item(last)
                gap = self._now - history.ended.item(last) > LONG_GAP * self._lifetime
        new_tokens = (len(keys) - seen) * self._block_size
        head = 2 * ((bisect(TURNS, turn) * TRAITS[2] + gap) * TRAITS[3] + bisect(NEW_TOKENS, new_tokens))
        tail = head + KINDS // 2
        runs = [
            (history.open(recall, part, len(keys), turn, lot, kind), kind)
            for part, kind in ((slice(known), head), (slice(known, len(recall.blocks)), tail))
            if part.stop > (part.start or 0)
        ]
        bonus = self.bonus[lot < 256 * self._share]
        tails = bonus[tail], bonus[tail + 1]
        if seen == len(keys):
            tails = min(tails[0], bonus[head]), min(tails[1], bonus[head + 1])
        heads = max(bonus[head], tails[0]), max(bonus[head + 1], tails[1])
        eviction_bonus = EvictionBonus(self.epoch + self._now, seen, heads, tails)
        return PromptAccess(eviction_bonus, len(request.tokens), seen * self._block_size, history, runs)

    def found(self, access: PromptAccess, cached_tokens: int) -> None:
        """What the real cache had of a prompt, on any rank."""
        self._found += min(cached_tokens, access.seen_tokens) / self._block_size

    def end(self, access: PromptAccess, generated: int) -> None:
        for serial, kind in access.runs:
            access.history.close(serial, self._now, kind + (generated < SHORT_ANSWER))

    def _came_back(self, run: int, sampled: int) -> None:
        history, blocks = self.history, sampled * self.history.one_in
        history.waiting[run] -= sampled
        self._fresh[history.kinds.item(run), bisect(reuse_model.LIMITS, self._now - history.ended.item(run))] += blocks
        self._fresh_squares += blocks * blocks

    def _fresh_hits(self) -> Floats:
        return self._kept.reshape(2, len(SIZES), -1) @ self._fresh.ravel()

    def _totals(self, hits: Floats) -> tuple[Floats, float]:
        """`_hits` and `_real_lead`, with these hits since the last fit."""
        lru, learned = hits
        real_lead = (self._found - lru[ACTUAL]) * self._learning[ACTUAL]
        return self._hits + np.stack([lru, (learned - lru) * self._learning]), self._real_lead + real_lead

    def _fit(self) -> None:
        history, elapsed = self.history, self._now - self._fitted
        used = slice(history.opened + 1)
        cells = np.searchsorted(reuse_model.LIMITS, self._now - history.ended[used], "right")
        cells += history.kinds[used] * reuse_model.AGES
        waiting = np.bincount(cells, history.waiting[used], self._fresh.size).reshape(KINDS, -1).astype(np.float64)
        waiting *= history.one_in

        sizes = np.array(SIZES) * self._cache_blocks
        by_age = reuse_model.kept(-np.arange(reuse_model.AGES, dtype=float)[None], waiting.sum(axis=0), sizes)
        lifetimes = np.where(waiting.sum() > sizes, by_age[:, 0] @ np.diff(reuse_model.EDGES), self._now)
        self._lifetime = lifetime = lifetimes.item(ACTUAL)
        self._score(lifetimes)
        self._stays_end = max(self._stays_end, self._now + max(self.bonus[1]))
        if not self._learning[ACTUAL]:
            # A page's time cannot be taken back, so the clock jumps. Or old stays would keep new blocks out for long.
            self.epoch, self._stays_end = self.epoch + max(0, self._stays_end - self._now), 0
        self._returning = self._fresh.sum() / elapsed
        self._returns += self._fresh
        self._squares, self._fresh_squares = self._squares + self._fresh_squares, 0
        self._exposure += waiting * elapsed
        self._fresh[:], self._kept[:], self.bonus = 0, by_age, [[0] * KINDS] * 2
        if self._eviction == "learned" and self._returns.any():
            self._learn(waiting, sizes, lifetime)

        fading = math.exp(-elapsed / max(MIN_MEMORY, MEMORY * lifetime))
        for evidence in self._returns, self._exposure, self._record:
            evidence *= fading
        self._squares *= fading
        self._recent *= np.exp(-elapsed / np.maximum(MIN_RECENT, RECENT * lifetimes))
        interval = max(int(np.clip(lifetime / 2, *FIT_EVERY)), len(cells) // 256)
        self._fitted, self._fit_at = self._now, self._now + interval

    def _score(self, lifetimes: Floats) -> None:
        """Credit the imagined caches with what has come back, and decide whether to give stays."""
        hits = self._fresh_hits()
        self._hits, self._real_lead = self._totals(hits)
        self._recent += hits
        if self._learning[ACTUAL]:
            self._record += self._found, hits[1, ACTUAL]
            if self._collapsed(hits.item(0, ACTUAL)):
                self._recent[:, ACTUAL] = hits.item(0, ACTUAL), self._found
        real, imagined = self._record + self._cache_blocks  # so that a short record says little
        lru, learned = self._recent.copy()
        learned[ACTUAL] *= min(1, real / imagined)
        ahead = learned > np.take(MARGINS, self._learning) * lru
        self._learning, self._found = ahead & (self._now > WARM_UP * lifetimes), 0

    def _collapsed(self, lru_blocks: float) -> bool:
        """Then the lead that stays have built up says nothing, and to wait until it fades would cost turnovers."""
        typical_blocks = self._fresh_squares / max(1.0, float(self._fresh.sum()))
        return self._found < COLLAPSE_SHARE * lru_blocks and lru_blocks >= COLLAPSE_RETURNS * typical_blocks

    def _learn(self, waiting: Floats, sizes: Floats, lifetime: float) -> None:
        ages = int(np.flatnonzero((self._exposure + self._returns).any(axis=0))[-1]) + 1
        returns, exposure = (values[:, :ages].reshape(*TRAITS, ages) for values in (self._returns, self._exposure))
        rates = reuse_model.hazards(returns, exposure, max(1, self._squares / self._returns.sum())).reshape(KINDS, ages)
        worths = reuse_model.worth(rates)
        # A later turn's new part cannot be kept, or come back, without its known part.
        known, new = worths.reshape(*TRAITS, ages)[:, 1:]
        np.minimum(new, known, out=new)
        self._kept[1, :, :, :ages] = reuse_model.kept(worths, waiting[:, :ages], sizes)
        if self._learning[ACTUAL]:
            self._give_stays(reuse_model.plan(worths, waiting[:, :ages], FILL * self._cache_blocks), lifetime)

    def _give_stays(self, shares: Floats, lifetime: float) -> None:
        """`shares` is [kinds, ages]: how much of each the plan keeps."""
        ages, self._share = shares.shape[1], float(shares[shares < 1].max(initial=0))
        whole, partly = (shares == 1).sum(axis=1), (shares > 0).sum(axis=1)  # in buckets of age
        if self._share:
            # A kind that has never been seen so old has taken too little room in the plan. It draws lots as well,
            # unless it would fit even if all the blocks that come back were of that kind.
            oldest = ((self._exposure[:, :ages] > 0) * np.arange(ages)).max(axis=1)
            fits = self._returning * reuse_model.EDGES[whole] < FILL * self._cache_blocks
            whole *= fits | (whole <= oldest + UNSEEN_AGES)
        stays = np.minimum(reuse_model.EDGES.take([whole, partly]), LONGEST_STAY * lifetime)
        self.bonus = (stays - lifetime).astype(np.int64).tolist()
