"""Which tiers of the cluster have each key. It lags behind the tiers, so it only guides placement."""

from collections.abc import Iterable, Iterator
from itertools import groupby, repeat

import numpy as np

from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.prefix import Prefix

SAMPLES = 16

Tiers = int  # a set of tiers, with a bit for each rank's pool, each host tier and each disk


class PrefixDirectory:
    def __init__(self) -> None:
        self.sizes: dict[Tiers, int] = {}  # the number of keys in each tier
        self._tiers: dict[Key, Tiers] = {}
        self._taken: Tiers = 0
        self._removed: Tiers = 0  # whose bits some keys may still have
        self._removed_keys = 0

    @property
    def distinct_keys(self) -> int:
        return len(self._tiers)

    def add_tier(self) -> Tiers:
        tier = ~self._taken & (self._taken + 1)  # the lowest free bit
        self._taken |= tier
        self.sizes[tier] = 0
        return tier

    def remove_tier(self, tier: Tiers) -> None:
        """Its keys are swept out together with those of other removed tiers, since a sweep visits every key."""
        self._removed |= tier
        self._removed_keys += self.sizes.pop(tier)
        if 4 * self._removed_keys >= len(self._tiers) or self._removed.bit_count() > len(self.sizes):
            self._taken &= ~self._removed
            self._tiers = {key: left for key, tiers in self._tiers.items() if (left := tiers & self._taken)}
            self._removed = self._removed_keys = 0

    def apply(self, tier: Tiers, changes: Iterable[Change]) -> None:
        by_key = self._tiers
        known = len(by_key)
        shared = 0  # the net gain of keys that other tiers have too
        for stored, keys in changes:
            # Most keys are in this tier alone, and one pass in C is all that they take.
            found = list(map(by_key.setdefault if stored else by_key.pop, keys, repeat(tier)))
            if found.count(tier) == len(found):
                continue
            start = 0
            for tiers, blocks in _runs(found):  # neighbouring keys mostly lie in the same tiers
                if tiers != tier:
                    run = dict.fromkeys(keys[start : start + blocks], tiers | tier if stored else tiers & ~tier)
                    if stored and not tiers & tier:  # a key that came in an earlier run too has been counted
                        shared += list(map(by_key.get, run)).count(tiers) if start else len(run)
                    elif tiers & tier and not stored:
                        shared -= len(run)
                    by_key.update(run)
                start += blocks
        self.sizes[tier] += len(by_key) - known + shared

    def tiers_of(self, key: Key) -> Tiers:
        return self._tiers.get(key, 0) & ~self._removed

    def match(self, prefix: Prefix, footprint: Footprint, *, exact: bool = False) -> "Match":
        """Unless `exact`, a long prefix is sampled. That can overlook a short gap between blocks of the same tiers."""
        runs = []
        for group, keys in enumerate(prefix.keys):
            if group in footprint.sliding:
                runs.append(_runs(self._look_up(keys)))
            elif keys and keys[0] in self._tiers:
                found = self._look_up(keys) if exact or len(keys) < 2 * SAMPLES else self._sample(keys)
                runs.append(_runs(found[: found.index(0)] if 0 in found else found))
            else:
                runs.append([])
        return Match(prefix, footprint, runs)

    def _look_up(self, keys: list[Key]) -> list[Tiers]:
        return list(map(self._tiers.get, keys, repeat(0)))

    def _sample(self, keys: list[Key]) -> list[Tiers]:
        """Like `_look_up` up to the first miss, but the keys between two equal samples are taken to be like those."""
        stride = len(keys) // SAMPLES
        found: list[Tiers] = []
        for tiers, samples in _runs(self._look_up(keys[::stride])):
            if not tiers:
                break
            found += [tiers] * (stride * (samples - 1))
            found += self._look_up(keys[len(found) : len(found) + stride])
        return found


class Match:
    """The tiers that have a prefix's pages: for each group, runs of consecutive blocks that lie in the same tiers."""

    def __init__(self, prefix: Prefix, footprint: Footprint, runs: list[list[tuple[Tiers, int]]]) -> None:
        self.prefix = prefix
        self._footprint = footprint
        self._runs = runs
        self._tokens: dict[Tiers, int] = {0: 0}
        self.present: Tiers = 0  # those that have any of the pages
        for group in runs:
            for tiers, _ in group:
                self.present |= tiers

    def tokens(self, tiers: Tiers) -> int:
        """Return the length of the hit that these tiers give together."""
        tiers &= self.present
        if tiers not in self._tokens:
            self._tokens[tiers] = self._longest_hit(tiers)
        return self._tokens[tiers]

    def deepest_first(self) -> Iterator[Tiers]:
        """Yield the tiers of each run, from the end of the prefix, so the longest hits come first."""
        return (tiers for tiers, _ in reversed(self._runs[0]))

    def _longest_hit(self, wanted: Tiers) -> int:
        if self._footprint.sliding:
            present = np.zeros((len(self._runs), len(self.prefix.keys[0])), np.bool_)
            for row, runs in zip(present, self._runs, strict=True):
                flags = np.repeat([bool(tiers & wanted) for tiers, _ in runs], [blocks for _, blocks in runs])
                row[: len(flags)] = flags
            return self.prefix.longest_hit(present, self._footprint)
        tokens = self.prefix.tokens
        for runs in self._runs:
            leading = 0
            for tiers, blocks in runs:
                if not tiers & wanted:
                    break
                leading += blocks
            tokens = min(tokens, leading * self._footprint.block_size)
        return tokens


def _runs(found: list[Tiers]) -> list[tuple[Tiers, int]]:
    """Return each run of equal values, with its length."""
    if found and found.count(found[0]) == len(found):
        return [(found[0], len(found))]
    return [(tiers, len(list(same))) for tiers, same in groupby(found)]


def each_tier(tiers: Tiers, start: int = 0) -> Iterator[Tiers]:
    """Yield the single tiers of a set, from bit `start` upwards and then from the lowest."""
    upper = tiers >> start << start
    for rest in upper, tiers ^ upper:
        while rest:
            yield (tier := rest & -rest)
            rest ^= tier
