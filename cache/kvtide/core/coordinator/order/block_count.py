"""The blocks that some conversations have together, with shared prefixes counted once."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from kvtide.core.coordinator.order.conversations import Conversation
from kvtide.core.pages.keys import Key, common_blocks
from kvtide.layout.groups import Layout

SAMPLES = 512  # keys that are counted, of a prompt that fills the context


class Counted(NamedTuple):
    samples: list[Key]  # each stands for the blocks since the one before
    rest_blocks: int = 0  # after the last sample. They are taken to be its own
    returning_blocks: int = 0


NOTHING = Counted([])


class BlockCount:
    def __init__(self, layout: Layout) -> None:
        self.conversations: dict[Conversation, Counted] = {}
        self.blocks = 0
        self.tenant_blocks: Counter[str] = Counter()
        self.returning_blocks = 0  # of the conversations that have had a second turn, whatever they share
        self._stride = max(1, layout.max_seq_len // layout.block_size // SAMPLES)
        self._users: Counter[Key] = Counter()

    def put(self, conversation: Conversation) -> None:
        """Add a conversation, or count it again after it has grown."""
        samples = conversation.keys[self._stride - 1 :: self._stride]
        rest_blocks = conversation.blocks - len(samples) * self._stride
        new = Counted(samples, rest_blocks, conversation.blocks if conversation.has_returned else 0)
        self._replace(conversation, self.conversations.get(conversation, NOTHING), new)
        self.conversations[conversation] = new

    def discard(self, conversation: Conversation) -> None:
        if old := self.conversations.pop(conversation, None):
            self._replace(conversation, old, NOTHING)

    def shared_blocks(self, conversation: Conversation) -> int:
        """Return how many of its leading blocks the other conversations have."""
        itself = int(conversation in self.conversations)
        keys, stride = conversation.keys, self._stride
        ends = range(stride - 1, len(keys), stride)
        return stride * bisect_left(ends, True, key=lambda end: self._users.get(keys[end], 0) <= itself)

    def own_blocks(self, conversation: Conversation) -> int:
        """Return what the count would gain if it were added, or lose if it were discarded."""
        return conversation.blocks - self.shared_blocks(conversation)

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
        self.blocks += growth
        self.tenant_blocks[conversation.scope.tenant] += growth
        self.returning_blocks += new.returning_blocks - old.returning_blocks
