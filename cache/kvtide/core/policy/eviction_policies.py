"""The eviction policies, by the names that `--eviction` takes. Register a new one here."""

from kvtide.core.policy.eviction import EvictionPolicy, LruEviction
from kvtide.core.policy.learned_eviction import LearnedEviction
from kvtide.errors import InputError

EVICTION_POLICIES: dict[str, type[EvictionPolicy]] = {
    "learned": LearnedEviction,
    "lru": LruEviction,
}


def new_eviction_policy(name: str, block_size: int, cache_blocks: int = 0) -> EvictionPolicy:
    if name not in EVICTION_POLICIES:
        raise InputError(f"eviction is {name!r}. Use one of {', '.join(EVICTION_POLICIES)}.")
    return EVICTION_POLICIES[name](block_size, cache_blocks)
