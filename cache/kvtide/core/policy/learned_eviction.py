"""The default eviction policy, which learns which blocks are reused.

The known and the new part of a prompt are each classed by the conversation's turn, the gap since its last turn, the
count of new tokens and the answer's length. The policy counts at which ages each class is reused. It fills the room
that is left at peak load with the classes and ages that yield the most hits, and keeps a class that fits only in part
for a sample of the conversations. Shadow caches score that plan against LRU, discounted by what the real cache
achieved. Its one set of parameters was chosen with the Mooncake and WEKA traces in view.
"""

import math
from bisect import bisect

import numpy as np

from kvtide.core.pages.arrays import Floats
from kvtide.core.policy import reuse_model
from kvtide.core.policy.eviction import MIN_BLOCKS, REAL_SIZE, SIZES, Bonus, EvictionPolicy, PromptFeatures

TURNS = (1, 2, 3, 6)
NEW_TOKENS = (2560,)
LONG_GAP = 0.75  # LRU lifetimes since the previous turn
# A class is one combination of: known or new blocks, turn, long gap or not, new tokens, long or short answer.
FEATURES = (2, len(TURNS) + 1, 2, len(NEW_TOKENS) + 1, 2)
CLASSES = math.prod(FEATURES)
# Time constants of decay, in LRU lifetimes but at least so many requests: of the reuse counts, and of the recent hits.
MEMORY, MIN_MEMORY = 16, 4000
RECENT, MIN_RECENT = 8, 200
WARM_UP = 3  # LRU lifetimes. Before that, nothing is known of the blocks that are reused late
UNSEEN_AGES = 2  # age buckets by which a class may be kept beyond the greatest age at which it has been seen
FILL = 0.9  # share of the room that is planned for: planning for too much evicts blocks just before their reuse
# The lead over LRU that turns bonuses on, and that keeps them on, as a share of LRU's hits or of its misses, whichever
# are fewer. The real cache gets only a part of that lead, and pays for each switch.
ON_MARGIN, OFF_MARGIN = 0.15, 0.03
COLLAPSE_SHARE, COLLAPSE_REUSES = 2 / 3, 8
SCATTER = 159  # 256 over the golden ratio, which spreads successive conversations evenly over the sample buckets


class LearnedEviction(EvictionPolicy):
    """Learns at which ages each class of block is reused, and keeps the classes with the most hits for their memory.

    A second shadow cache follows this policy. While it does not beat the shadow LRU cache, every bonus is zero.
    """

    classes = CLASSES

    def __init__(self, block_size: int, cache_blocks: int = 0) -> None:
        super().__init__(block_size, cache_blocks)
        self.bonus = [[0] * CLASSES] * 2  # by class: for conversations outside the sample, and for those in it
        self._sample_share = 0.0  # of the conversations, which get to keep the classes that fit only in part
        self._bonuses_expire = 0  # when the longest bonus given so far runs out
        self._enabled = np.zeros(len(SIZES), np.bool_)  # whether a cache of each size would give bonuses
        self._enabled_at = 0  # when the real cache's were last turned on
        # LRU's lifetime then. Bonuses are relative to it, and if it moved, earlier blocks would gain on later ones.
        self._base_lifetime = 0.0
        self._shadow_learned = np.ones_like(self._shadow_lru)
        # Decaying sums, from which the reuse rates are fitted.
        self._reuses = np.zeros_like(self._reused)
        self._exposure = np.zeros_like(self._reused)  # blocks times the requests for which they waited
        self._squares = 0.0
        # Decaying sums: the hits of LRU's and of the learned shadow cache, and LRU's misses.
        self._recent = np.zeros((3, len(SIZES)))
        self._enabled_hits = np.zeros(2)  # likewise, with bonuses on: the real hits, and those that were expected
        # Hits over LRU's while bonuses were on, up to the last refit.
        self._shadow_gain = np.zeros(len(SIZES))
        self._real_gain = 0.0

    def _classify(self, blocks: int, seen_blocks: int, previous: int | None) -> PromptFeatures:
        history = self.history
        turn = long_gap = 0
        bucket = self._now * SCATTER % 256
        if previous is not None and self._continues(previous, seen_blocks):
            turn = history.turns[previous] + 1
            bucket = history.sample_buckets[previous]
            long_gap = int(self._now - history.ended[previous] > LONG_GAP * self._lifetime)
        growth = bisect(NEW_TOKENS, (blocks - seen_blocks) * self._block_size)
        known_class = 2 * ((bisect(TURNS, turn) * FEATURES[2] + long_gap) * FEATURES[3] + growth)
        return PromptFeatures(turn, bucket, known_class, known_class + CLASSES // 2)

    def _continues(self, previous: int, seen_blocks: int) -> bool:
        """Whether a prompt is the next turn after that of this span, and does not just share its system prompt.

        It must repeat most of that prompt, and some of its new blocks if it had any.
        """
        history = self.history
        previous_blocks = history.prompt_blocks[previous]
        if history.classes[previous] < CLASSES // 2:  # a span of known blocks
            return previous_blocks - seen_blocks < 2 * history.one_in  # the history may have lost the last one
        return 2 * seen_blocks > previous_blocks

    def _bonuses(self, features: PromptFeatures, blocks: int, seen_blocks: int) -> tuple[Bonus, Bonus]:
        bonus = self.bonus[1 if features.sample_bucket < 256 * self._sample_share else 0]
        known_long, known_short = bonus[features.known_class : features.known_class + 2]
        new_long, new_short = bonus[features.new_class : features.new_class + 2]
        if seen_blocks == blocks:
            new_long = min(new_long, known_long)
            new_short = min(new_short, known_short)
        return (max(known_long, new_long), max(known_short, new_short)), (new_long, new_short)

    def _gain_over_lru(self) -> Floats:
        """The shadow cache switches policy for free, so its gain is scaled by the share that the real cache got."""
        shadow_gain, real_gain = self._gains()
        achieved = (real_gain + self._cache_blocks) / (max(0, shadow_gain[REAL_SIZE]) + self._cache_blocks)
        gains: Floats = np.clip(achieved, 0, 1) * shadow_gain
        gains[REAL_SIZE] = min(gains[REAL_SIZE], max(0, real_gain))
        return gains

    def _gains(self) -> tuple[Floats, float]:
        """`_shadow_gain` and `_real_gain`, including the hits since the last refit."""
        lru = self._hits_since_refit(self._shadow_lru)
        shadow_gain = np.where(self._enabled, self._hits_since_refit(self._shadow_learned) - lru, 0)
        real_gain = self._found - lru[REAL_SIZE] if self._enabled[REAL_SIZE] else 0
        return self._shadow_gain + shadow_gain, self._real_gain + real_gain

    def _refit(self, waiting: Floats, lifetimes: Floats, next_shadow_lru: Floats) -> None:
        elapsed = self._now - self._last_refit
        self._compare_with_lru(lifetimes)
        self._bonuses_expire = max(self._bonuses_expire, self._now + max(self.bonus[1]))
        if not self._enabled[REAL_SIZE]:
            # Timestamps cannot be lowered, so the clock jumps past them. Otherwise old blocks would keep new ones out.
            self._clock_offset += int(self.pace * max(0, self._bonuses_expire - self._now))
            self._bonuses_expire = 0
        self._reuses += self._reused
        self._squares += self._reused_squares
        self._exposure += waiting * elapsed
        self._shadow_learned[:] = next_shadow_lru
        self.bonus = [[0] * CLASSES] * 2
        if self._reuses.any():
            self._learn(waiting)

        decay = math.exp(-elapsed / max(MIN_MEMORY, MEMORY * self._lifetime))
        for counts in self._reuses, self._exposure, self._enabled_hits:
            counts *= decay
        self._squares *= decay
        self._recent *= np.exp(-elapsed / np.maximum(MIN_RECENT, RECENT * lifetimes))

    def _compare_with_lru(self, lifetimes: Floats) -> None:
        """Decide for each size whether bonuses are on until the next refit."""
        lru = self._hits_since_refit(self._shadow_lru)
        learned = self._hits_since_refit(self._shadow_learned)
        self._shadow_gain, self._real_gain = self._gains()
        self._recent += lru, learned, self._wanted - lru
        if self._enabled[REAL_SIZE]:
            # The real cache has kept the blocks from before the first bonus as LRU does.
            older = reuse_model.EDGES[1:] > self._last_refit - self._enabled_at
            mixed = np.where(older, self._shadow_lru, self._shadow_learned)
            self._enabled_hits += self._found, self._hits_since_refit(mixed)[REAL_SIZE]
            if self._has_collapsed(lru.item(REAL_SIZE)):
                self._recent[:2, REAL_SIZE] = lru[REAL_SIZE], self._found
        else:
            self._enabled_at = self._now
            self._base_lifetime = self._lifetime
        found, expected = self._enabled_hits + self._cache_blocks  # a prior, so that a few hits change little
        lru, learned, missed = self._recent.copy()
        learned[REAL_SIZE] *= min(1, found / expected)
        ahead = learned - lru > np.where(self._enabled, OFF_MARGIN, ON_MARGIN) * np.minimum(lru, missed)
        self._enabled = ahead & (self._now > WARM_UP * lifetimes)

    def _has_collapsed(self, lru_hits: float) -> bool:
        """True if the real hits since the last refit fell far below LRU's, over enough reuses to rule out chance.

        Then the workload has changed, and the policy falls back to LRU without waiting for its past gain to decay.
        """
        typical_blocks = self._reused_squares / max(1.0, float(self._reused.sum()))
        return self._found < COLLAPSE_SHARE * lru_hits and lru_hits >= COLLAPSE_REUSES * typical_blocks

    def _learn(self, waiting: Floats) -> None:
        """Fit the reuse rates, and from them fill the shadow cache and set the bonuses."""
        ages = int(np.flatnonzero((self._exposure + self._reuses).any(axis=0))[-1]) + 1
        reuses, exposure = (values[:, :ages].reshape(*FEATURES, ages) for values in (self._reuses, self._exposure))
        rates = reuse_model.reuse_rates(reuses, exposure, max(1, self._squares / self._reuses.sum()))
        density = reuse_model.hit_density(rates.reshape(CLASSES, ages))
        # The new blocks of a later turn cannot be kept, or reused, without its known blocks.
        known, new = density.reshape(*FEATURES, ages)[:, 1:]
        np.minimum(new, known, out=new)
        self._shadow_learned[:, :, :ages] = reuse_model.kept(density, waiting[:, :ages], self._rooms)
        if self._enabled[REAL_SIZE]:
            room = FILL * max(MIN_BLOCKS, self._cache_blocks - self._occupied.peak)
            self._set_bonuses(reuse_model.plan(density, waiting[:, :ages], room), room)

    def _set_bonuses(self, shares: Floats, room: float) -> None:
        """Turn a plan into bonuses. `shares` is [classes, ages]: the share of those blocks that the plan keeps."""
        self._sample_share = float(shares[shares < 1].max(initial=0))
        # The age buckets for which each class is kept: for all conversations, and for those in the sample.
        for_all = np.count_nonzero(shares == 1, axis=1)
        for_sample = np.count_nonzero(shares > 0, axis=1)
        if self._sample_share:
            # The plan underestimates the memory of a class that has never been seen so old. So only the sample keeps
            # it, unless it would fit even if all reused blocks were of that class.
            ages = shares.shape[1]
            oldest = np.where(self._exposure[:, :ages] > 0, np.arange(ages), 0).max(axis=1)
            reused_per_request = self._reused.sum() / (self._now - self._last_refit)
            fits = reused_per_request * reuse_model.EDGES[for_all] < room
            for_all = np.where(fits | (for_all <= oldest + UNSEEN_AGES), for_all, 0)
        # A class that is not kept at all goes first, so that any room to spare is left to the better ones.
        keep_for = np.where(for_sample > 0, reuse_model.EDGES.take([for_all, for_sample]), -self._lifetime)
        self.bonus = (keep_for - self._base_lifetime).astype(np.int64).tolist()
