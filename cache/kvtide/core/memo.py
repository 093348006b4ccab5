"""Carrying the invalidations over to the next coordinator, so that it can trust what the tiers still hold."""

from kvtide.core.epochs import Epochs
from kvtide.core.messages import NO_MEMO, Memo
from kvtide.core.placement import NodeView


class Memos:
    """Every host tier keeps the latest Memo, on its disk if it has one, and an Invalidate succeeds once all have it.

    So a new coordinator has heard of every invalidation if all the holders that the newest Memo names are present.
    If one is missing it begins a new epoch, and the cache is cold.
    """

    def __init__(self, epochs: Epochs, nodes: dict[str, NodeView], incarnation: int) -> None:
        self.begun = False
        self._epochs, self._nodes, self._version = epochs, nodes, incarnation

    @property
    def holders(self) -> list[NodeView]:
        return [node for node in self._nodes.values() if node.incarnation]

    def begin(self) -> bool:
        """Call it once the host tiers are there, before the first request. Returns whether the cache is warm."""
        newest = max((node.memo for node in self.holders), key=lambda memo: memo.version, default=NO_MEMO)
        self.begun, self._version = True, max(self._version, newest.version)
        if warm := bool(newest.version) and {*newest.holders} <= {node.holder for node in self.holders}:
            self._epochs.restore(newest)
        return warm

    def next(self) -> Memo:
        self._version += 1
        holders = tuple(node.holder for node in self.holders)
        return Memo(self._version, holders, self._epochs.tenants, self._epochs.table())
