"""Hit statistics: where prompts were found, why the rest was not, and what caches of other sizes would find."""

from collections import Counter
from collections.abc import Callable

from kvtide.core.coordinator.outputs import Outbox, PrefixBroke
from kvtide.core.coordinator.prefix_breaks import PrefixBreaks
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.protocol.epochs import Epochs

TIERS = ("device", "host", "disk", "store")
MISSES = ("never_seen", "prefix_break", "evicted", "invalidated", "load_failed", "elsewhere", "store_not_loaded")


class HitStats:
    """Shows each prompt to the eviction policy, and counts each of its tokens once: as a hit, or as a kind of miss."""

    def __init__(
        self, eviction: EvictionPolicy, epochs: Epochs, breaks: PrefixBreaks, outbox: Outbox, block_size: int
    ) -> None:
        self.tokens: Counter[str] = Counter()
        self.count_store: Callable[[RequestState], None] | None = None  # if there is a store
        self._eviction = eviction
        self._epochs = epochs
        self._breaks = breaks
        self._outbox = outbox
        self._block_size = block_size

    @property
    def hit_rate(self) -> float:
        return sum(self.tokens[tier] for tier in TIERS) / max(1, self.tokens.total())

    def begin(self, entry: RequestState, now_s: float) -> None:
        """Take in a request that is about to start. After an invalidation, the policy knows it by its former keys."""
        access = self._eviction.begin(entry.request)
        if entry.request.keys and (root := self._epochs.former_root(entry.scope, now_s)):
            seen_tokens = access.history.seen_blocks(entry.with_root(root, self._block_size).keys) * self._block_size
            if seen_tokens > access.seen_tokens:
                access = access._replace(seen_tokens=seen_tokens, invalidated=True)
        entry.accessed(access, self._block_size)

    def started(self, entry: RequestState) -> None:
        """Look for a break in the prefix of a request or a lease, once its hit is known."""
        hit = entry.hit
        if self.count_store:
            self.count_store(entry)
        known_tokens = max(hit.tokens, hit.best_tokens, hit.access.seen_tokens if hit.access else 0)
        entry.compared(self._breaks.observe(entry, known_tokens, self._block_size))

    def prefilled(self, entry: RequestState) -> None:
        """Count a prompt. Only now is it known that its hit in the host tier has arrived."""
        hit, tokens = entry.hit, self.tokens
        if hit.access is None:
            return
        self._eviction.found(hit.access, max(hit.tokens, hit.best_tokens))
        tokens["device"] += hit.device_tokens
        tokens["host"] += hit.host_tokens
        tokens["disk"] += hit.disk_tokens
        tokens["store"] += hit.store_tokens
        for reason, count in entry.prefilled().items():
            tokens[reason] += count
        if hit.prefix_break:
            self._outbox.notices.append(PrefixBroke(entry))

    def estimates(self) -> dict[float, float]:
        """Return the hit rate so far, had the tiers been so many times their size, from the policy's shadow caches."""
        shadow, total = self._eviction.estimates(), max(1, self.tokens.total())
        return {size: min(1, max(0, self.hit_rate + (hits - shadow[1]) / total)) for size, hits in shadow.items()}
