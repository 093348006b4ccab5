"""Telling the tiers to evict a conversation's blocks last, or first."""

from itertools import islice

from kvtide.core.coordinator.cluster import SHORTLIST, Cluster, RankView
from kvtide.core.coordinator.outputs import Outbox, Target
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.protocol.rank import Touch


class BlockKeeper:
    """A block is kept by an eviction bonus. That runs out by itself, so a lost coordinator leaves nothing pinned."""

    def __init__(self, cluster: Cluster, eviction: EvictionPolicy, outbox: Outbox) -> None:
        self._cluster = cluster
        self._eviction = eviction
        self._outbox = outbox
        self._kept_until = 0

    @property
    def clock(self) -> int:
        return self._eviction.clock

    def ticks(self, requests: int) -> int:
        """Return how far the clock, which other models advance too, goes during so many of this model's requests."""
        return int(self._eviction.pace * requests)

    def keep(self, keys: list[Key], requests: int) -> int:
        """Give these blocks a bonus of so many requests, or more to outlast all that were kept before. Returns it."""
        self._kept_until = max(self._kept_until, self.clock + self.ticks(requests))
        self._touch(keys, 0, self._kept_until - self.clock, rising=len(keys))
        return self._kept_until - self.clock

    def give_up(self, keys: list[Key], start: int) -> None:
        """Have the blocks from `start` on evicted before any others."""
        self._touch(keys[start:], start, -self.clock - 1, rising=0)

    def _touch(self, keys: list[Key], start: int, bonus: int, rising: int) -> None:
        if not keys:
            return
        order = EvictionBonus().evict_order(bonus, start, start + len(keys), 0)
        touch = Touch(keys, order, rising, self.clock)
        targets: dict[Target, None] = {}
        for key in keys[-1], keys[len(keys) // 2], keys[0]:
            for _, owner in islice(self._cluster.owners(self._cluster.directory.tiers_of(key)), SHORTLIST):
                if isinstance(owner, RankView):
                    targets[owner.index] = targets[owner.node.name] = None
                else:
                    targets[owner.name] = None
        for target in targets:
            self._outbox.send(target, touch)
