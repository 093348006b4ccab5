"""Bringing a conversation's KV up from the disk shortly before its next turn is expected."""

import heapq
import math
from itertools import count

from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.cluster import Cluster
from kvtide.core.coordinator.dispatch import STAGE_AHEAD
from kvtide.core.coordinator.order.conversations import Conversation
from kvtide.core.coordinator.order.working_set import WorkingSet
from kvtide.core.coordinator.remote_fetch import HOST_SHARE

EARLY = 0.7  # of its expected think time, after which a conversation is brought up


class DiskPrefetcher:
    def __init__(self, cluster: Cluster, members: WorkingSet, cache_ops: CacheOps) -> None:
        self._cluster = cluster
        self._members = members
        self._cache_ops = cache_ops
        self._due: list[tuple[float, int, Conversation, int]] = []  # a heap, with the turns that each had had
        self._serials = count()
        self._fetched: dict[Conversation, None] = {}

    @property
    def next_s(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def expect(self, member: Conversation, think_s: float) -> None:
        if member.rank and member.rank.node.state.disk.total:
            heapq.heappush(self._due, (member.ended_s + EARLY * think_s, next(self._serials), member, member.turns))

    def forget(self, conversation: Conversation) -> None:
        self._fetched.pop(conversation, None)

    def poll(self, now_s: float, waiting: int) -> None:
        """Load the conversations that are due, unless the queue is long. Then a turn is staged while it waits."""
        idle = self._members.idle
        if self.next_s <= now_s:
            self._fetched = {member: None for member in self._fetched if member in idle}
        while self.next_s <= now_s:
            _, serial, member, turns = heapq.heappop(self._due)
            if member in idle and member.turns == turns and waiting < STAGE_AHEAD and not self._fetch(member):
                heapq.heappush(self._due, (math.floor(now_s) + 1, serial, member, turns))  # so they keep their order

    def _fetch(self, member: Conversation) -> bool:
        """Returns False while it waits for room or for the disk. Blocks can be kept only once they are in memory."""
        rank = member.rank
        assert rank
        node, tiers_of = rank.node, self._cluster.directory.tiers_of
        if self._cluster.nodes.get(node.name) is not node:
            return True
        blocks = sum(other.blocks for other in {member, *self._fetched} if other.rank and other.rank.node is node)
        if blocks * rank.footprint.layout.cached_block_bytes > HOST_SHARE * node.state.host.total:
            return False
        self._members.keep(member)
        memory = rank.tier | node.host_tier
        keys = [key for key in member.keys if tiers_of(key) & (memory | node.disk_tier) == node.disk_tier]
        if keys and member not in self._fetched:
            self._cache_ops.stage(member.scope, keys, rank)
        self._fetched[member] = None
        return not keys
