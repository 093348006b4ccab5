"""The blocks that some conversations have together, with shared prefixes counted once."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from kvtide.core.coordinator.order.conversations import Conversation
from kvtide.core.pages.keys import Key, common_blocks
from kvtide.layout.groups import Layout

SAMPLES = 512  # keys that are counted, of a prompt that fills the context
MAX_PENDING = 4096  # conversations. This bounds the pause when the count is first needed


class Counted(NamedTuple):
    samples: list[Key]  # each stands for the blocks since the one before
    rest_blocks: int = 0  # after the last sample. They are taken to be its own
    returning_blocks: int = 0


NOTHING = Counted([])


class BlockCount:
    """A conversation's keys are counted only once a count is read, and that is seldom unless memory is short."""

    def __init__(self, layout: Layout) -> None:
        self.conversations: dict[Conversation, Counted] = {}
        self._changed_tenants: set[str] = set()
        self._blocks = 0
        self._tenant_blocks: Counter[str] = Counter()
        self._returning_blocks = 0
        self._stride = max(1, layout.max_seq_len // layout.block_size // SAMPLES)
        self._users: Counter[Key] = Counter()
        self._pending: dict[Conversation, tuple[list[Key], int, bool]] = {}  # keys, blocks and `has_returned`
        self._pending_blocks = 0

    @property
    def blocks(self) -> int:
        if self._pending:
            self._count_pending()
        return self._blocks

    @property
    def blocks_bound(self) -> int:
        """An upper bound on `blocks`, which costs nothing to read."""
        return self._blocks + self._pending_blocks

    @property
    def returning_blocks(self) -> int:
        """The blocks of the conversations that have had a second turn, whatever they share."""
        if self._pending:
            self._count_pending()
        return self._returning_blocks

    def tenant_blocks(self, tenant: str) -> int:
        if self._pending:
            self._count_pending()
        return self._tenant_blocks[tenant]

    def take_changed_tenants(self) -> set[str]:
        """Return the tenants whose blocks may have changed since the last call."""
        self._count_pending()
        changed, self._changed_tenants = self._changed_tenants, set()
        return changed

    def put(self, conversation: Conversation) -> None:
        """Add a conversation, or count it again after it has grown."""
        self.conversations.setdefault(conversation, NOTHING)
        if pending := self._pending.get(conversation):
            self._pending_blocks -= pending[1]
        self._pending[conversation] = conversation.keys, conversation.blocks, conversation.has_returned
        self._pending_blocks += conversation.blocks
        if len(self._pending) > MAX_PENDING:
            self._count_pending()

    def discard(self, conversation: Conversation) -> None:
        if pending := self._pending.pop(conversation, None):
            self._pending_blocks -= pending[1]
        if (old := self.conversations.pop(conversation, NOTHING)) is not NOTHING:
            self._replace(conversation, old, NOTHING)

    def shared_blocks(self, conversation: Conversation) -> int:
        """Return how many of its leading blocks the other conversations have."""
        if self._pending:
            self._count_pending()
        itself = int(conversation in self.conversations)
        keys, stride = conversation.keys, self._stride
        ends = range(stride - 1, len(keys), stride)
        return stride * bisect_left(ends, True, key=lambda end: self._users.get(keys[end], 0) <= itself)

    def own_blocks(self, conversation: Conversation) -> int:
        """Return what the count would gain if it were added, or lose if it were discarded."""
        return conversation.blocks - self.shared_blocks(conversation)

    def _count_pending(self) -> None:
        for conversation, (keys, blocks, has_returned) in self._pending.items():
            samples = keys[self._stride - 1 :: self._stride]
            new = Counted(samples, blocks - len(samples) * self._stride, blocks if has_returned else 0)
            self._replace(conversation, self.conversations[conversation], new)
            self.conversations[conversation] = new
        self._pending.clear()
        self._pending_blocks = 0

    def _replace(self, conversation: Conversation, old: Counted, new: Counted) -> None:
        users, before = self._users, len(self._users)
        same = common_blocks(old.samples, new.samples) if old.samples and new.samples else 0
        if added := new.samples[same:]:
            users.update(added)
        removed = old.samples[same:]
        for key, count in zip(removed, list(map(users.pop, removed)), strict=True):
            if count == 1:  # then no other conversation has a later key either
                break
            users[key] = count - 1
        growth = (len(users) - before) * self._stride + new.rest_blocks - old.rest_blocks
        self._blocks += growth
        self._tenant_blocks[conversation.scope.tenant] += growth
        self._changed_tenants.add(conversation.scope.tenant)
        self._returning_blocks += new.returning_blocks - old.returning_blocks
