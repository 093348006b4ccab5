"""How much of a host tier each model needs for its hits, measured on a sample of the pages that it uses.

A page's reuse distance is the bytes of the other pages that its model has used since it last used this one. An LRU
cache of that model alone hits the page exactly if it is larger than that. So the distances say what a model would earn
with any share of the tier, whatever share it has now.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints
from kvtide.core.pages.keys import Key

UNITS = 64  # distances and shares are counted in such parts of the tier
SAMPLES = 2048  # about so many of a model's pages stand for a whole tier of them
HALF_LIFE_UNITS = 32  # a reuse counts half once all models together have used so many more units
MAX_MODELS = 256  # beyond these, the one that has been idle longest is forgotten


@dataclass(eq=False)
class Generation:
    """The sampled pages whose last use fell into one stretch of their model's traffic, of about one unit."""

    model: int
    weights: dict[Key, int] = field(default_factory=dict)  # the bytes that each page stands for
    size_bytes: int = 0


@dataclass(eq=False)
class ModelHistory:
    generations: list[Generation] = field(default_factory=list)  # oldest first
    reused: Floats = field(default_factory=lambda: np.zeros(UNITS))  # bytes, by their distance in whole units
    last_used: int = 0  # the clock's reading then


class ReuseDistances:
    def __init__(self) -> None:
        self.models: dict[int, ModelHistory] = {}
        self.clock = 0  # the units that all models have used
        self._uncounted_bytes = 0  # less than a unit
        self._generation_of: dict[Key, Generation] = {}

    def record(self, keys: list[Key], sizes: Ints, models: Ints, tier_bytes: int) -> None:
        """Note one use of these pages. One with a size of 0 is not in the tier, and counts only if it is remembered."""
        unit_bytes = max(1, tier_bytes // UNITS)
        used = self._take_reused(keys, unit_bytes)
        least_weight = max(1, tier_bytes // SAMPLES)
        chance = np.fromiter(keys, "S4", len(keys)).view("<u4") / (1 << 32)  # keys are hashes
        for at in np.flatnonzero(chance * least_weight < sizes).tolist():
            used[models.item(at)].setdefault(keys[at], max(sizes.item(at), least_weight))
        for model, weights in used.items():
            self._add(model, weights, unit_bytes)
        units, self._uncounted_bytes = divmod(self._uncounted_bytes, unit_bytes)
        if units:
            self.clock += units
            for history in self.models.values():
                history.reused *= 0.5 ** (units / HALF_LIFE_UNITS)

    def _take_reused(self, keys: list[Key], unit_bytes: int) -> dict[int, dict[Key, int]]:
        """Count the remembered ones of these pages as reused, and forget them. Returns their weights, by model."""
        by_generation: dict[Generation, list[Key]] = defaultdict(list)
        for key in filter(self._generation_of.__contains__, keys):
            by_generation[self._generation_of.pop(key)].append(key)
        taken = {
            generation: {key: generation.weights.pop(key) for key in some} for generation, some in by_generation.items()
        }
        used: dict[int, dict[Key, int]] = defaultdict(dict)
        for generation, weights in taken.items():
            history = self.models[generation.model]
            since = history.generations[history.generations.index(generation) :]
            distance = (sum(one.size_bytes for one in since) - 1) // unit_bytes
            history.reused[min(distance, UNITS - 1)] += sum(weights.values())
            used[generation.model] |= weights
        for generation, weights in taken.items():
            generation.size_bytes -= sum(weights.values())
        return used

    def _add(self, model: int, weights: dict[Key, int], unit_bytes: int) -> None:
        """Make these pages the model's latest, and forget those that a whole tier could not have kept."""
        history = self.models[model] = self.models.get(model) or ModelHistory()
        history.last_used = self.clock
        generations = history.generations = [one for one in history.generations if one.weights]
        for key, weight in weights.items():
            if key in self._generation_of:  # an engine has given it the labels of two models
                continue
            if not generations or generations[-1].size_bytes >= unit_bytes:
                generations.append(Generation(model))
            self._generation_of[key] = latest = generations[-1]
            latest.weights[key] = weight
            latest.size_bytes += weight
            self._uncounted_bytes += weight
        excess_bytes = sum(one.size_bytes for one in generations) - UNITS * unit_bytes
        while generations and excess_bytes > 0:
            excess_bytes -= generations[0].size_bytes
            self._forget(generations.pop(0))
        if len(self.models) > MAX_MODELS:
            for generation in self.models.pop(min(self.models, key=lambda one: self.models[one].last_used)).generations:
                self._forget(generation)

    def _forget(self, generation: Generation) -> None:
        for key in generation.weights:
            del self._generation_of[key]
