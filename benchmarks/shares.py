"""How a host tier's memory follows two models' traffic, beside one LRU for both and beside fixed splits.

The traffic is synthetic, and no bytes move: it drives the tier's own bookkeeping. Time is counted in tierfuls, the
bytes of prompts that would fill the tier once.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import count

import numpy as np
from tables import arguments_for, print_table

from kvtide.core.host.shared_slots import SharedSlots
from kvtide.core.host.slots import Shape
from kvtide.core.packing import RAW
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import MODEL_SHIFT
from kvtide.core.pages.slabs import shared_geometry
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, Slots

MIB = 1 << 20
TIER_BYTES = 16 << 30
PAGE_BYTES = 2 * MIB, 20 * MIB  # Llama 3.1 8B in blocks of 16 tokens, and 70B in blocks of 64
PROMPT_BYTES = 80 * MIB
PROMPTS = TIER_BYTES // PROMPT_BYTES  # a tierful
SPLITS = 0.1, 0.3, 0.5, 0.7, 0.9  # the first model's part

Prompt = tuple[int, list[Key]]  # its model, and its pages


class Tier:
    """With `labelled` off it cannot tell the models apart, and so is one LRU."""

    def __init__(self, size_bytes: int, *, labelled: bool = True) -> None:
        geometry = shared_geometry(size_bytes)
        self._labelled = labelled
        self._clock = 0
        self.slots = SharedSlots(1, geometry, (), 1, send=lambda _, answer: setattr(self, "answer", answer))
        self.answer: Slots
        for model, size in enumerate(PAGE_BYTES):
            self.slots.join(model)
            self.slots.attach(model, Shape((size,), RAW))
        self.slots.committed(geometry.slabs)

    def serve(self, model: int, keys: list[Key]) -> int:
        """Look a prompt up, and store it. Returns the bytes of its prefix that were there."""
        self._clock += 1
        self.slots.handle(model, PrepareLoad(0, keys))
        hit = int((self.answer.indices == np.arange(len(self.answer.indices))).sum())
        self.slots.handle(model, Complete(0))
        order = EvictionBonus().evict_order(self._clock, 0, len(keys), 0)
        sizes, labels = (
            np.full(len(keys), value) for value in (PAGE_BYTES[model], model * self._labelled << MODEL_SHIFT)
        )
        self.slots.handle(model, PrepareStore(0, keys, sizes, None, order, labels))
        self.slots.handle(model, Complete(0, written=True))
        self.slots.pool.take_changes()
        self.slots.pool.take_effects()
        return hit * PAGE_BYTES[model]

    def second_models_bytes(self) -> int:
        return int(np.count_nonzero(self.slots.pool.sizes == PAGE_BYTES[1])) * PAGE_BYTES[1]


class Split:
    def __init__(self, part: float) -> None:
        self._tiers = [Tier(int(TIER_BYTES * share)) for share in (part, 1 - part)]

    def serve(self, model: int, keys: list[Key]) -> int:
        return self._tiers[model].serve(model, keys)

    def second_models_bytes(self) -> int:
        return self._tiers[1].second_models_bytes()


def prompts(rng: np.random.Generator, model: int, tierfuls: float | None) -> Iterator[Prompt]:
    """Draw evenly from this many tierfuls of prompts. With None, no prompt comes twice."""
    known: dict[int, list[Key]] = {}
    for serial in count():
        number = int(rng.integers(int(tierfuls * PROMPTS))) if tierfuls else serial
        if number not in known:
            known[number] = [rng.bytes(32) for _ in range(PROMPT_BYTES // PAGE_BYTES[model])]
        yield model, known[number]


def mixed(rng: np.random.Generator, first: Iterator[Prompt], second: Iterator[Prompt], part: float) -> list[Prompt]:
    """Return a tierful, of which the first model has about this part."""
    return [next(first if rng.random() < part else second) for _ in range(PROMPTS)]


def hit_rate(tier: Tier | Split, traffic: list[Prompt]) -> float:
    return sum(tier.serve(*prompt) for prompt in traffic) / (len(traffic) * PROMPT_BYTES)


def traffic_moves(tierfuls: int) -> None:
    rng = np.random.default_rng(0)
    first, second = (prompts(rng, model, 0.9) for model in (0, 1))
    tiers = {"kvtide": Tier(TIER_BYTES), "one LRU": Tier(TIER_BYTES, labelled=False), "halves": Split(0.5)}
    rows = []
    for done in range(-tierfuls, tierfuls):
        traffic = mixed(rng, first, second, float(done < 0))
        rates = [hit_rate(tier, traffic) for tier in tiers.values()]
        if done >= -1:
            shares = [tier.second_models_bytes() / TIER_BYTES for tier in tiers.values()]
            rows.append([done + 1, *(f"{share:.0%} / {rate:.0%}" for share, rate in zip(shares, rates, strict=True))])
    title = "moving traffic: the second model's memory / hits, once it has all requests. Each reuses 90% of the tier"
    print_table(title, [["tierfuls since", *tiers], *rows])


def steady(tierfuls: int) -> None:
    rows = []
    for name, sizes, part in (
        ("60% of the tier, beside 4 times the traffic that is never reused", (0.6, None), 0.2),
        ("30% beside 300%, with equal traffic", (0.3, 3.0), 0.5),
        ("200% beside 80%, with a quarter of its traffic", (2.0, 0.8), 0.2),
        ("80% beside 80%, with equal traffic", (0.8, 0.8), 0.5),
    ):
        rng = np.random.default_rng(0)
        first, second = (prompts(rng, model, size) for model, size in enumerate(sizes))
        tiers = [Tier(TIER_BYTES), Tier(TIER_BYTES, labelled=False), *map(Split, SPLITS)]
        rates: Counter[int] = Counter()
        for done in range(-2 * tierfuls, 2 * tierfuls):
            traffic = mixed(rng, first, second, part)
            for at, tier in enumerate(tiers):
                rates[at] += hit_rate(tier, traffic) * (done >= 0) / (2 * tierfuls)
        splits = [rates[at] for at in range(2, len(tiers))]
        rows.append([name, *(f"{rate:.1%}" for rate in (rates[0], rates[1], splits[SPLITS.index(0.5)], max(splits)))])
    headings = ["the prompts that the models reuse", "kvtide", "one LRU", "halves", "the best of 5 splits"]
    print_table("steady hit rates", [headings, *rows])


if __name__ == "__main__":
    tables = {"moving": traffic_moves, "steady": steady}
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), tables, {"tierfuls": 6}, {"tierfuls": 1})
    for table in arguments.tables:
        tables[table](arguments.tierfuls)
