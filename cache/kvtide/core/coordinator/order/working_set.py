"""The working set: the conversations whose KV is meant to be in the cache, and the room that they leave."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, takewhile
from typing import NamedTuple

from kvtide.core.coordinator.cluster import Cluster, RanksByLoad, pool_blocks
from kvtide.core.coordinator.order.block_count import BlockCount
from kvtide.core.coordinator.order.conversations import Conversation
from kvtide.core.coordinator.order.keeper import BlockKeeper
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, common_blocks

FILL = 0.93  # of the cache. The rest is free for copies, or holds a second copy of what is being onboarded
GROWTH = 0.07  # of the size of the returning conversations, that is left for them to grow into
SEVERAL = 4  # turns
KEEP = 4  # the eviction bonus of the members' blocks, in requests for each member
LOSS = 1 / 8  # a member that misses more than this share of what it had shows that the working set is too large
CUT = 0.25  # of the missed blocks, by which the capacity then goes below the working set's size
RECOVERY = 1 / 32  # by which it rises again while each member has a turn
OVERFULL = 4  # times the cache, beyond which idle members have long been evicted, and their keys only take memory


class CacheSize(NamedTuple):
    """The size of a model's cache, in blocks."""

    pool: int = 0  # of all its ranks
    least: float = 0.0  # below which misses never lower the capacity
    memory: float = 0.0  # that may be filled, of the pools and the host tiers
    most: float = 0.0  # likewise, with the disks


class WorkingSet:
    """A member has a request that is running or may be offered, or it is between turns and expected back."""

    def __init__(
        self,
        footprint: Footprint,
        shares: Mapping[str, float],
        cluster: Cluster,
        ranks: RanksByLoad,
        keeper: BlockKeeper,
    ) -> None:
        self.count = BlockCount(footprint.layout)
        self.idle: OrderedDict[Conversation, None] = OrderedDict()  # the members between turns, longest idle first
        self.growth_blocks = 0.0  # that a member is expected to add
        self._footprint = footprint
        self._shares = shares
        self._cluster = cluster
        self._ranks = ranks
        self._keeper = keeper
        self._size = CacheSize()
        self._is_measured = False
        self._learned_blocks = math.inf

    def __contains__(self, conversation: Conversation) -> bool:
        return conversation in self.count.conversations

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self.count.conversations)

    @property
    def size(self) -> CacheSize:
        """The cache's size. It is measured when it is first read after `forget_size`."""
        if not self._is_measured:
            self._size = self._measure()
            self._is_measured = True
        return self._size

    def forget_size(self) -> None:
        self._is_measured = False

    @property
    def capacity_blocks(self) -> float:
        size = self.size
        return max(size.least, min(self._learned_blocks, size.most))

    @property
    def room_blocks(self) -> float:
        """What another conversation may take."""
        count = self.count
        return self.capacity_blocks - count.blocks - GROWTH * min(count.returning_blocks, count.blocks)

    @property
    def is_full(self) -> bool:
        """Whether the members will outgrow the cache. Nothing is gained by deferring while none has a second turn."""
        return self.count.returning_blocks > 0 and self._room_later_blocks < 0

    @property
    def _room_later_blocks(self) -> float:
        return self.room_blocks - len(self.count.conversations) * self.growth_blocks

    def fits(self, conversation: Conversation) -> bool:
        return not self.count.returning_blocks or self.count.own_blocks(conversation) <= self.room_blocks

    def will_fit(self, conversation: Conversation) -> bool:
        """Whether it fits even when it and the members have grown as conversations usually do."""
        blocks = self.count.own_blocks(conversation) + self.growth_blocks
        return not self.count.returning_blocks or blocks <= self._room_later_blocks

    def use_of_share(self, tenant: str) -> float:
        return self.count.tenant_blocks(tenant) / self._shares[tenant]

    def is_within_share(self, conversation: Conversation) -> bool:
        """Whether its tenant may take the room for it from other tenants. Each may have one conversation at least."""
        tenant = conversation.scope.tenant
        blocks = self.count.tenant_blocks(tenant)
        share_blocks = self._shares[tenant] * self.capacity_blocks / (1 + GROWTH)
        return len(self._shares) > 1 and (not blocks or blocks + self.count.own_blocks(conversation) <= share_blocks)

    def least_priorities(self) -> dict[str, int]:
        """Return the lowest priority among each tenant's members."""
        return {one.scope.tenant: one.priority for one in sorted(self, key=lambda one: -one.priority)}

    def outranks(self, conversation: Conversation) -> bool:
        """Whether it would fit in place of its tenant's members of a lower priority."""
        tenant, priority = conversation.scope.tenant, conversation.priority
        lower = [one for one in self if one.priority < priority and one.scope.tenant == tenant]
        return bool(lower) and self._fits_without(conversation, lower)

    def expire(self, idle_since_s: float) -> None:
        """Take out the members that have been idle since before this time, or that are far too many for the cache."""
        while self.idle:
            oldest = next(iter(self.idle))
            if oldest.ended_s >= idle_since_s and not self._is_overfull():
                return
            self.leave(oldest)

    def make_room(self, conversation: Conversation, idle_since_s: float) -> bool:
        """Make it fit by taking out members that have been idle since before this time. Returns whether it does."""
        late = list(takewhile(lambda member: member.ended_s < idle_since_s, self.idle))
        if self._fits_without(conversation, late):
            while late and not self.fits(conversation):
                self.leave(late.pop(0))
        return self.fits(conversation)

    def demote(self, can_wait: Callable[[RequestState], bool]) -> list[Conversation]:
        """Take members out until the rest fit, and return them. None goes before it has had a turn.

        They are taken from the tenant that is furthest over its share, lowest priority first, and never from a tenant
        within its share. Among members with several turns, the one with the most turns for its size goes first.
        """
        victims: list[Conversation] = []
        if self.count.blocks > self.capacity_blocks:
            able = [one for one in self if one.turns_in_set and (not one.entry or can_wait(one.entry))]
            able.sort(key=lambda one: (one.priority, -min(SEVERAL, one.turns_in_set), one.blocks / one.turns_in_set))
            by_tenant = defaultdict[str, deque[Conversation]](deque)
            for one in able:
                by_tenant[one.scope.tenant].append(one)
            while self.count.blocks > self.capacity_blocks and any(by_tenant.values()):
                tenant = max(filter(by_tenant.get, by_tenant), key=self.use_of_share)
                if self.use_of_share(tenant) <= self.capacity_blocks:
                    break
                victims.append(victim := by_tenant[tenant].popleft())
                victim.demoted = True
                self.leave(victim, give_up=True)
        return victims

    def found(self, member: Conversation, hit_blocks: int) -> None:
        """Learn from a turn's hit how much the cache really serves: a disk may be too slow, or the nodes uneven."""
        missed_blocks = member.expected_blocks - 1 - hit_blocks
        if missed_blocks > LOSS * member.expected_blocks:
            blocks = min(self.capacity_blocks, max(self.count.blocks, self.size.memory)) - CUT * missed_blocks
            self._learned_blocks = max(self.size.least, blocks)
        else:
            self._learned_blocks *= 1 + RECOVERY / len(self.count.conversations)

    def join(self, conversation: Conversation) -> None:
        conversation.turns_in_set = 0
        conversation.demoted = False
        conversation.expected_blocks = 0
        self.count.put(conversation)

    def turn_began(self, member: Conversation, earlier_keys: list[Key]) -> None:
        self.idle.pop(member, None)
        self.count.put(member)
        member.expected_blocks = common_blocks(earlier_keys, member.keys)
        if member.kept_clock is not None:
            self._keeper.give_up(earlier_keys, max(member.expected_blocks, member.base_blocks))

    def turn_ended(self, member: Conversation) -> None:
        self.count.put(member)
        self.idle[member] = None
        member.turns_in_set += 1

    def leave(self, conversation: Conversation, *, give_up: bool = False) -> None:
        """Remove a conversation. With `give_up`, the blocks that only it has used are evicted first."""
        self.count.discard(conversation)
        self.idle.pop(conversation, None)
        if give_up:
            shared_blocks = max(conversation.base_blocks, self.count.shared_blocks(conversation))
            self._keeper.give_up(conversation.keys, shared_blocks)
        conversation.kept_clock = None
        if not conversation.entry:
            conversation.keys = []

    def keep(self, member: Conversation) -> None:
        member.kept_clock = self._keeper.clock
        bonus = self._keeper.keep(member.keys, KEEP * len(self.count.conversations))
        if member.entry and member.may_return:  # a rank offloads some of its blocks before it has reported its end
            member.entry.scheduling.least_bonus = bonus

    def keep_all(self) -> None:
        """Renew each member's bonus when half of it has run out."""
        stale = self._keeper.clock - self._keeper.ticks(KEEP * len(self.count.conversations)) // 2
        for member in self:
            if member.is_worth_keeping and (member.kept_clock is None or member.kept_clock < stale):
                self.keep(member)

    def _is_overfull(self) -> bool:
        """Whether the idle members are far too many. A bound and the last size usually rule that out, for free."""
        limit = OVERFULL * len(self.count.conversations) / len(self.idle)
        return self.count.blocks_bound > limit * self._size.most and self.count.blocks > limit * self.size.most

    def _measure(self) -> CacheSize:
        """Add up the tiers. A disk repeats what is in memory, and a host tier what a connector's engine has."""
        cluster, ranks, block_bytes = self._cluster, self._ranks, self._block_bytes()
        pool = pool_blocks(ranks.all.values(), block_bytes)
        host = ranks.host_share * cluster.host_blocks(self._footprint.layout, block_bytes)
        disk = ranks.host_share * (sum(node.state.disk.total for node in cluster.nodes.values()) // block_bytes)
        memory = max(pool, host) if ranks.largest and not ranks.largest.is_hosted else pool + host
        return CacheSize(pool, max(pool, memory / 2), FILL * memory, FILL * max(memory, disk))

    def _block_bytes(self) -> int:
        """Return what a block of an average member takes. Of a window or a state, its next turn needs only the end."""
        most = self._footprint.layout.cached_block_bytes
        blocks = max(1, self.count.blocks // max(1, len(self.count.conversations)))
        return min(most, int(self._footprint.bytes_for(blocks)) // blocks)

    def _fits_without(self, conversation: Conversation, members: Iterable[Conversation]) -> bool:
        lacking = self.count.own_blocks(conversation) - self.room_blocks
        return any(freed >= lacking for freed in accumulate(map(self.count.own_blocks, members), initial=0))
