"""The slots of a host tier behind connectors, which several models share."""

from collections.abc import Mapping

import numpy as np

from kvtide.core.host.arena_io import SELF
from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import MODEL
from kvtide.core.pages.pool import Shortfall
from kvtide.core.policy.model_shares import ModelEviction
from kvtide.core.policy.quotas import QuotaEviction
from kvtide.core.protocol.host import PrepareLoad, PrepareStore, ToHost


class SharedSlots(SlotManager):
    """No slab belongs to a model. Eviction chooses whose pages go, and a slab moves to the size that lacks room."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.models = ModelEviction(self.pool)
        self.pool.set_eviction(self.models)
        self.pool.any_sizes = True
        self._quotas = QuotaEviction(self.pool, self.groups, self.models)

    def handle(self, rank: int, message: ToHost) -> None:
        if isinstance(message, PrepareStore) and rank != SELF:  # the tier's own stores are followed by a look-up
            packed = self.shape_of(rank).packing.sizes(message.sizes)
            labels = message.labels if len(message.labels) else np.zeros_like(packed)
            self._record_use(message.keys, np.where(packed, packed, message.sizes), labels)
        super().handle(rank, message)
        if isinstance(message, PrepareLoad) and message.keys:
            found = self.pool.find(message.keys)
            self._record_use(message.keys, self.pool.sizes[found], self.pool.labels[found])

    def _record_use(self, keys: list[Key], sizes: Ints, labels: Ints) -> None:
        self.models.distances.record(keys, sizes, labels & MODEL, self.total_bytes)

    def _room_will_come(self, rank: int, wants: Mapping[int, int], shortfall: Shortfall) -> bool:
        """Also wait for loads. A busy model has pinned pages in all of its slabs, and must still give some up."""
        # The tier keeps pages pinned until its own stores are answered, so those would deadlock on its own pins.
        pinning = any(client.ops for other, client in self.clients.items() if other != SELF or rank != SELF)
        if pinning and shortfall.needed_bytes <= shortfall.available_bytes:
            self.pool.vacate(wants)
            return True
        return super()._room_will_come(rank, wants, shortfall)
