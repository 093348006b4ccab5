"""Eviction from a host tier that several models share: memory goes to the model that earns hits with it."""

from collections.abc import Iterator, Mapping

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints
from kvtide.core.pages.eviction import Front, HeapEvictor
from kvtide.core.pages.labels import MODEL
from kvtide.core.pages.pool import PagePool
from kvtide.core.policy.reuse_distances import UNITS, ReuseDistances

LEAST_GAIN = 0.001  # a unit is earned only if this part of it has lately been reused
INCUMBENT_GAIN = 1.25  # what a model's hits count within its present share, so that equals do not trade places


class ModelEviction:
    """Keeps each model's cached pages apart, within each of the numbered queues that `QuotaEviction` may ask for.

    The victim is the coldest page of the models that have more than they have earned. So memory that nobody has
    earned goes by eviction order alone, and pages that are never reused displace only those. A model in use always
    has a slab's worth, or that slab would change hands with every store.
    """

    def __init__(self, pool: PagePool) -> None:
        self.distances = ReuseDistances()
        self.cached_bytes: dict[int, int] = {}  # by the model's bits in a label
        self._pool = pool
        self._queues = HeapEvictor()
        self._earned_units: dict[int, int] = {}
        self._share_bytes: dict[int, int] = {}
        self._divided_at = -1  # by the distances' clock

    def add(self, pages: Ints, order: Ints, queue: int = 0) -> None:
        for model, chosen in self._by_model(pages):
            self._queues.add(pages[chosen], order[chosen], _queue_of(model, queue))
            self._count(model, self._pool.bytes_of(pages[chosen]))

    def remove(self, pages: Ints) -> None:
        self._queues.remove(pages)
        for model, chosen in self._by_model(pages):
            self._count(model, -self._pool.bytes_of(pages[chosen]))

    def pop(self, count: int, queue: int = 0) -> Ints:
        if len(self.cached_bytes) == 1:
            (model,) = self.cached_bytes
        else:
            fronts = self._fronts(queue)
            model = self._victim(fronts)
            half_a_unit = self._pool.total_bytes // (2 * UNITS)  # after which the model is chosen again
            count = min(count, max(1, half_a_unit // self._pool.sizes.item(fronts[model].page)))
        victims = self._queues.pop(count, _queue_of(model, queue))
        self._count(model, -self._pool.bytes_of(victims))
        return victims

    def peek(self, queue: int) -> tuple[int, int]:
        return min(self._fronts(queue).values())[:2]

    def _fronts(self, queue: int) -> dict[int, Front]:
        """Return the coldest page of each model that has any in this queue."""
        return {model: front for model in self.cached_bytes if (front := self._queues.front(_queue_of(model, queue)))}

    def _victim(self, fronts: dict[int, Front]) -> int:
        if self._divided_at != self.distances.clock:
            self._divide()
        cached, shares = self.cached_bytes, self._share_bytes
        if over := [model for model in fronts if cached[model] > shares.get(model, 0)]:
            return min(over, key=fronts.__getitem__)
        return max(fronts, key=lambda model: cached[model] / shares[model])

    def _divide(self) -> None:
        """Work out the shares. Pages are being evicted, so what the tier holds now is all that it can hold."""
        pool, histories = self._pool, self.distances.models
        self._divided_at = self.distances.clock
        unit_bytes = max(1, pool.total_bytes // UNITS)
        gains = {model: history.reused / unit_bytes for model, history in histories.items()}
        for model in gains.keys() & self._earned_units:
            gains[model][: self._earned_units[model]] *= INCUMBENT_GAIN
        self._earned_units = earned_units(gains, -(-pool.used_bytes // unit_bytes))
        self._share_bytes = {model: units * unit_bytes for model, units in self._earned_units.items()}
        for model, history in histories.items():
            if self._divided_at - history.last_used < UNITS:
                self._share_bytes[model] = max(self._share_bytes[model], pool.slabs.slab_bytes)

    def _by_model(self, pages: Ints) -> Iterator[tuple[int, Ints | slice]]:
        models = self._pool.labels[pages] & MODEL
        if not np.count_nonzero(models != models.item(0)):
            yield models.item(0), slice(None)
            return
        for model in np.unique(models).tolist():
            yield model, np.flatnonzero(models == model)

    def _count(self, model: int, size_bytes: int) -> None:
        self.cached_bytes[model] = self.cached_bytes.get(model, 0) + size_bytes
        if not self.cached_bytes[model]:
            del self.cached_bytes[model]


def earned_units(gains: Mapping[int, Floats], units: int) -> dict[int, int]:
    """Hand out up to `units`, where `gains[model][n]` is what a model gains by its nth unit.

    Each round gives one model the run of further units with the best mean gain. Unit by unit would overlook a model
    that gains nothing until its whole working set fits.
    """
    earned = dict.fromkeys(gains, 0)
    gaining = [model for model in gains if gains[model].max() > LEAST_GAIN]
    while runs := [
        (*_best_run(rest), model) for model in gaining if len(rest := gains[model][earned[model] :][:units])
    ]:
        gain, length, model = max(runs)
        if gain <= LEAST_GAIN:
            break
        earned[model] += length
        units -= length
    return earned


def _best_run(gains: Floats) -> tuple[float, int]:
    """Return the best mean of any number of leading gains, and that number."""
    means = gains.cumsum() / np.arange(1, len(gains) + 1)
    best = int(means.argmax())
    return means.item(best), best + 1


def _queue_of(model: int, queue: int) -> int:
    return model << 32 | queue
