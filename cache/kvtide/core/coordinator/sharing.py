"""How the served models allow for each other in the host tiers: they have one eviction clock, and part of the room."""

from collections.abc import Iterable

from kvtide.core.coordinator.cluster import Cluster, NodeView
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.pages.labels import label_of
from kvtide.core.policy.eviction import EvictionPolicy

IDLE_S = 60.0  # without a request, after which the other models count on a model's memory


class TierSharing:
    """Each host tier divides its own memory. The coordinator only follows that, in what it plans for each model."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._requests = self._clock = 0
        self._used_s: dict[str, float] = {}  # by served name, of those that are not idle

    def request_begins(self, name: str, eviction: EvictionPolicy, now_s: float) -> None:
        """Call it before the policy is shown the request, whose timestamp is then later than any other model's."""
        self._used_s[name] = now_s
        self._requests += 1
        eviction.share_clock(self._clock, self._requests)
        self._clock = eviction.clock + 1

    def update(self, models: list[ServedModel], cache_only: Iterable[str], now_s: float) -> None:
        """Set each model's `host_share`. The requests of engines that are no ranks are unseen, so those are in use."""
        self._used_s = {name: used_s for name, used_s in self._used_s.items() if now_s - used_s < IDLE_S}
        in_use = {_model_bits(name) for name in (*self._used_s, *cache_only)}
        total_bytes = sum(node.state.host.total for node in self._cluster.nodes.values())
        for model in models:
            if len(models) == 1 or not total_bytes:
                model.ranks.host_share = 1.0
            else:
                others = in_use - {_model_bits(model.name)}
                nodes = {rank.node for rank in model.ranks.all.values()}
                model.ranks.host_share = sum(_room_bytes(node, others) for node in nodes) / total_bytes


def host_bytes(node: NodeView, name: str) -> int:
    """Return what the model of this name has cached in a node's host tier."""
    return dict(node.state.model_bytes).get(_model_bits(name), 0)


def _model_bits(name: str) -> int:
    """Return the key of a served name in `HostState.model_bytes`."""
    return label_of(0, "", "", name)


def _room_bytes(node: NodeView, others: set[int]) -> float:
    """Return what the others leave, and at least an equal part: a model that planned for less would never earn more."""
    taken = [size for bits, size in node.state.model_bytes if size and bits in others]
    return max(node.state.host.total - sum(taken), node.state.host.total / (1 + len(taken)))
