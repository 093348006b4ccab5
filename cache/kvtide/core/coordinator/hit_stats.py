"""Whether the cache pays off: where prompts were found, why the rest was not, and what other sizes would find."""

from collections import Counter
from collections.abc import Iterable

from kvtide.core.coordinator.placement import NodeView, RankView
from kvtide.core.coordinator.queue import RequestState
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.layout.groups import Layout

TIERS = ("device", "host", "disk")
MISSES = ("never_seen", "evicted", "invalidated", "load_failed", "elsewhere")


def cache_blocks(layout: Layout, ranks: Iterable[RankView], nodes: Iterable[NodeView]) -> int:
    """What all the tiers hold. A tier that packs has more blocks than its bytes would say."""
    device = sum(rank.state.device.total for rank in ranks) // layout.block_bytes
    return device + sum(
        max(node.state.host.total // layout.block_bytes, len(node.directory.keys) // len(layout.groups))
        for node in nodes
    )


class HitStats:
    """Each prompt token that has been prefilled is counted once: under the tier that had it, or why none did."""

    def __init__(self, forecast: EvictionPolicy, block_size: int) -> None:
        self.tokens: Counter[str] = Counter()
        self._forecast, self._block_size = forecast, block_size

    @property
    def hit_rate(self) -> float:
        return sum(self.tokens[tier] for tier in TIERS) / max(1, self.tokens.total())

    def prefilled(self, entry: RequestState) -> None:
        """Only now is it known that what the host tier promised has arrived."""
        if entry.access is None:
            return
        prompt, hit = len(entry.request.tokens), entry.hit_tokens
        # The last token is always run, so a block that ends the prompt is no miss that memory could have saved.
        seen = min(entry.access.seen_tokens, (prompt - 1) // self._block_size * self._block_size)
        self._forecast.found(entry.access, max(hit, entry.best_tokens))
        self.tokens.update(device=entry.device_tokens, host=entry.host_tokens, disk=entry.disk_tokens)
        for reason, reach in (
            ("load_failed", entry.failed_tokens),
            ("elsewhere", entry.best_tokens),
            ("invalidated" if entry.access.invalidated else "evicted", seen),
            ("never_seen", prompt),
        ):
            self.tokens[reason] += max(0, reach - hit)
            hit = max(hit, reach)

    def estimates(self) -> dict[float, float]:
        """The hit rate so far, had the tiers been so many times their size: the real one, plus the imagined gain."""
        imagined, total = self._forecast.estimates(), max(1, self.tokens.total())
        return {size: min(1, max(0, self.hit_rate + (hits - imagined[1]) / total)) for size, hits in imagined.items()}
