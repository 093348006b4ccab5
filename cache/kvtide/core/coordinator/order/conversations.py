"""Recognising which conversation a request continues, and learning when conversations send their next turn."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.epochs import Scope

MAX_IDLE = 1 << 14  # conversations of one tenant that are remembered between their turns
TAIL = 16  # a turn continues a prompt even if it differs in the last part in this many, as when a template is redone
HORIZON = 10  # turns, over which a conversation's growth is foreseen
THINK_SAMPLES = 256
DECAY = 1 - 1 / 128  # of the counts of turns, for each that ends
PRIOR = 16  # later turns, that are taken to have been like the first turns
LIKELY = 0.4  # the share of turns that another must have followed. Those that are still to come count as not
REFILLS = 2  # unused room costs about half: nothing while a rank prefills, or once a smaller turn has taken it
LATE = 0.95  # a conversation that has been idle for longer than this quantile of think times is taken to have ended
LATE_MARGIN = 1.25
LEAST_LATE_S = 1.0


@dataclass(slots=True, eq=False)
class Conversation:
    """A request that continues nothing is a conversation too, until it turns out to have only one turn."""

    scope: Scope
    session: str = ""
    priority: int = 0
    keys: list[Key] = field(default_factory=list)  # of its latest prompt, while they are of use
    prompt_blocks: int = 0  # of that prompt
    blocks: int = 0  # with its answer, once that has ended
    base_blocks: int = 0  # that its first turn found cached, so others use them too
    entry: RequestState | None = None  # its open turn
    rank: RankView | None = None  # of its latest turn
    may_return: bool = False  # as far as was known when that began
    turns: int = 0  # that have ended
    ended_s: float = 0.0  # when the last did
    think_s: float | None = None  # between its last two turns
    turns_in_set: int = 0  # since it last joined the working set
    demoted: bool = False  # it has been taken out of the working set to make room, and has not joined it since
    kept_clock: int | None = None  # the eviction clock when its blocks were last kept, if they are
    expected_blocks: int = 0  # that its open turn should hit, if it has been in the working set since the last
    names: list[Key | tuple[str, str]] = field(default_factory=list)  # by which its next turn finds it

    @property
    def has_returned(self) -> bool:
        return self.think_s is not None

    @property
    def is_worth_keeping(self) -> bool:
        """Whether it has had a turn or is likely to have another, unlike a request that stands alone."""
        return self.turns > 0 or self.may_return


class Conversations:
    """A request continues the idle conversation whose last prompt it repeats, or else the latest of its session.

    A session may have several, as when an agent has subagents.
    Keys and sessions are both of one tenant, so a request never continues another tenant's conversation.
    """

    def __init__(self) -> None:
        self.late_s = LEAST_LATE_S
        self._usual_think_s = 0.0
        self._idle = defaultdict[str, OrderedDict[Conversation, None]](OrderedDict)  # by tenant, the longest idle first
        self._by_name: dict[Key | tuple[str, str], Conversation] = {}
        self._thinks_s: deque[float] = deque()
        self._sorted_s: list[float] = []  # the same, ascending
        # Decaying counts, for first turns and for later ones.
        self._ended = [0.0, 0.0]
        self._followed = [0.0, 0.0]
        self._turns = self._growth_blocks = 0.0  # and for all turns

    def of_session(self, tenant: str, session: str, salt: str | None) -> Conversation | None:
        found = self._by_name.get((tenant, session))
        return found if found and salt in (None, found.scope.salt) else None

    def continued_by(self, entry: RequestState) -> Conversation | None:
        found = next(filter(None, map(self._by_name.get, reversed(entry.request.keys))), None)
        if entry.session and not (found and found.session == entry.session):
            return self.of_session(entry.scope.tenant, entry.session, entry.scope.salt)
        return found

    def begin_turn(self, entry: RequestState, conversation: Conversation | None) -> Conversation:
        if conversation is None:
            conversation = Conversation(entry.scope)
        else:
            self.forget(conversation)
            self._followed[conversation.has_returned] += 1
            conversation.think_s = max(0.0, entry.arrival_s - conversation.ended_s)
            if len(self._thinks_s) == THINK_SAMPLES:
                del self._sorted_s[bisect_left(self._sorted_s, self._thinks_s.popleft())]
            self._thinks_s.append(conversation.think_s)
            insort(self._sorted_s, conversation.think_s)
            self._growth_blocks += max(0, len(entry.request.keys) - conversation.prompt_blocks)
        conversation.entry = entry
        conversation.scope = entry.scope
        conversation.session = entry.session
        conversation.priority = entry.priority
        conversation.keys = entry.request.keys
        conversation.prompt_blocks = len(conversation.keys)
        conversation.may_return = not entry.ends_session and self._is_likely_to_return(conversation)
        return conversation

    def end_turn(self, conversation: Conversation, now_s: float) -> bool:
        """Remember a conversation until its next turn. Returns whether there is likely to be one."""
        later, keys, tenant = conversation.has_returned, conversation.keys, conversation.scope.tenant
        self._ended[later] = DECAY * self._ended[later] + 1
        self._followed[later] *= DECAY
        self._turns = DECAY * self._turns + 1
        self._growth_blocks *= DECAY
        conversation.turns += 1
        conversation.ended_s = now_s
        if len(keys) > conversation.base_blocks:  # or any request with its system prompt would be taken for it
            conversation.names = [keys[-1], keys[max(conversation.base_blocks, len(keys) - len(keys) // TAIL - 2)]]
        if conversation.session and keys:
            conversation.names.append((tenant, conversation.session))
        if not conversation.names:
            return False
        for name in conversation.names:
            self._by_name[name] = conversation
        idle = self._idle[tenant]
        idle[conversation] = None
        if len(idle) > MAX_IDLE:
            self.forget(next(iter(idle)))
        return self._is_likely_to_return(conversation)

    def forget(self, conversation: Conversation) -> None:
        for name in conversation.names:
            if self._by_name.get(name) is conversation:
                del self._by_name[name]
        if conversation.names:
            del self._idle[conversation.scope.tenant][conversation]
            conversation.names = []

    @property
    def growth_blocks(self) -> float:
        """What a request's conversation adds in its next `HORIZON` turns, on average."""
        return HORIZON * self._growth_blocks / max(1.0, self._turns)

    def next_think_s(self, conversation: Conversation) -> float:
        return self._usual_think_s if conversation.think_s is None else conversation.think_s

    def refit(self) -> None:
        if thinks_s := self._sorted_s:
            self._usual_think_s = thinks_s[len(thinks_s) // 2]
            self.late_s = max(LEAST_LATE_S, LATE_MARGIN * thinks_s[int(LATE * len(thinks_s))])

    def soon_s(self, refill_s: float) -> float:
        """Return for how long after a turn a conversation is about to return.

        Until then, the recomputing that its KV is likely to save outweighs leaving as much of a pool unused.
        `refill_s`, the time to prefill a whole pool, converts the one into the other.
        """
        if not self._sorted_s:
            return 0.0
        thinks_s = np.array(self._sorted_s)
        share = self._return_share(later=True) / len(thinks_s)
        returned = share * np.arange(1, len(thinks_s) + 1)
        gain_s = returned * REFILLS * refill_s - share * thinks_s.cumsum() - (1 - returned) * thinks_s
        return self._sorted_s[gain_s.argmax()] if gain_s.max() > 0 else 0.0

    def _is_likely_to_return(self, conversation: Conversation) -> bool:
        return bool(conversation.session) or self._return_share(conversation.has_returned) >= LIKELY

    def _return_share(self, later: bool) -> float:
        first = self._followed[False] / max(1.0, self._ended[False])
        return min(1.0, (self._followed[True] + PRIOR * first) / (self._ended[True] + PRIOR) if later else first)
