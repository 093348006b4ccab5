"""The coordinator's settings, and the parts of it that all its served models use."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvtide.core.config import Policy
from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.cluster import Cluster
from kvtide.core.coordinator.outputs import Outbox
from kvtide.core.coordinator.placement import PlacementPolicy, least_cost
from kvtide.core.coordinator.store import StoreView
from kvtide.core.protocol.epochs import Epochs


class CoordinatorConfig(NamedTuple):
    max_queue: int  # for each served model
    eviction: str = "learned"
    weights: Mapping[str, float] = {"": 1.0}  # by tenant
    policy: Policy = "max_utilization"  # of the ranks behind a connector
    secret: bytes = b""  # set where engines have connectors, to sign the leases' salts
    key_notices: bool = False  # whether to return what KV events need
    placement: PlacementPolicy = least_cost
    expert_parallel: bool = False  # each rank of a served model needs all the others, so they are lost together
    order: Literal["conversation", "arrival"] = "conversation"
    max_wait_s: float | None = None  # the longest that the order makes a request wait, if it has no deadline
    tenants_change: bool = False  # whether tenants may be added while it runs
    store_sync_s: float | None = None  # set where there is a store: for how long its epochs may go unread

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.weights.values())
        return {tenant: weight / total for tenant, weight in self.weights.items()}


@dataclass(frozen=True)
class Shared:
    """The parts of the coordinator that all its served models use."""

    config: CoordinatorConfig
    shares: Mapping[str, float]  # by tenant. They change in place
    incarnation: int
    cluster: Cluster
    epochs: Epochs
    cache_ops: CacheOps
    counters: Counter[str]
    outbox: Outbox
    store: StoreView | None
