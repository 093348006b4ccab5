"""Projecting the most memory that some sequences will hold at once, and whether they can all still finish."""

from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.footprint import Footprint

_ZERO = np.zeros(1, np.int64)


class GrowthPlan(NamedTuple):
    """The lengths of some sequences, in ticket order: now, and at their ends, if each grows by one token a step."""

    tokens: Ints  # that its next step needs pages for
    final_tokens: Ints  # the most that it will need pages for
    steps: Ints  # after the next one, until it ends
    shared_bytes: Ints  # the part of its pages that is counted elsewhere


def peak_bytes(footprint: Footprint, growth_plan: GrowthPlan) -> int:
    """Return an upper bound on what the sequences hold at any step. The total peaks just before one ends."""
    size = footprint.block_size
    count = len(growth_plan.steps)
    order = growth_plan.steps.argsort()
    ends = growth_plan.steps[order]
    padded = growth_plan.tokens[order] + (size - 1)
    final = footprint.blocks(growth_plan.final_tokens[order]) * size
    limits = [(footprint.page_bytes[group], footprint.max_pages[group] * size) for group in footprint.sliding]

    last = -growth_plan.shared_bytes[order].astype(np.float64)  # what each sequence holds at its own end
    totals = np.full(count, last.sum())  # what all hold at each one's end, if none has released anything
    for page_bytes, limit in [(footprint.lasting_bytes, None), *limits]:
        top = final if limit is None else np.minimum(final, limit)
        start = np.minimum(padded, top)
        growth = np.minimum(top - start, ends)
        stops = np.sort(growth)
        stopped = stops.searchsorted(ends)
        grown = np.concatenate([_ZERO, stops.cumsum()])[stopped] + ends * (count - stopped)
        totals += (start.sum() + grown) * (page_bytes / size)
        last += (start + growth) * (page_bytes / size)
    return int((totals - (last.cumsum() - last)).max() + 0.5)


def size_skew(footprint: Footprint, growth_plan: GrowthPlan, kept_share: float) -> float:
    """Return how many times more sequences keep running than their bytes suggest, if the last ones are suspended.

    At least `kept_share` of the bytes stay. The result is 1 if the last are no larger than the rest, now or at the end.
    """
    blocks = footprint.blocks(np.array([growth_plan.tokens, growth_plan.final_tokens]))
    sizes = footprint.bytes_for(blocks) - growth_plan.shared_bytes
    kept = np.maximum(sizes, 1).cumsum(axis=1)
    counts = np.arange(1, kept.shape[1] + 1) / kept.shape[1]
    return float((counts / np.maximum(kept / kept[:, -1:], kept_share)).max())


def memory_time(footprint: Footprint, growth_plan: GrowthPlan) -> Ints:
    """Estimate each sequence's byte-steps: the bytes that it holds, summed over its steps."""
    middle: Ints = footprint.blocks(np.minimum(growth_plan.tokens + growth_plan.steps // 2, growth_plan.final_tokens))
    return (footprint.bytes_for(middle) - growth_plan.shared_bytes) * (growth_plan.steps + 1)


def safe_to_grow(wanted: Ints, needs: Ints, owned: Ints, room: int) -> Flags:
    """Return which sequences may have the bytes that they want now, such that all can still finish (the banker's rule).

    They would finish in order of what they still need, each handing on what it owns. Bytes given to one are missed
    only by those that finish before it, so the first can always go.
    """
    order = needs.argsort(kind="stable")
    slack = room + (owned[order].cumsum() - owned[order]) - needs[order]
    taken = wanted[order].cumsum()
    allowed = np.empty(len(order), np.bool_)
    allowed[order] = taken <= np.minimum.accumulate(np.append(room, (slack + taken)[:-1]))
    allowed |= wanted == 0
    return allowed
