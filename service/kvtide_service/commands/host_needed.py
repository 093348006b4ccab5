"""How much host memory a number of requests or of agents takes, for `plan`."""

import math
from bisect import bisect_left
from typing import NamedTuple

from kvtide.core.config import RankConfig
from kvtide.core.policy.admission import Admission
from kvtide.layout.groups import Layout

MAX_GRANT_BYTES = 1 << 60
SLACK = 1.1  # ranks do not get equal numbers of requests, nor do requests start in the same step


class Need(NamedTuple):
    tokens: int | None  # in the host tier. None if no size is enough
    reason: str


def for_requests(count: int, config: RankConfig, ranks: int, isl: int, osl: int) -> Need:
    """Return the host tier with which admission starts this many requests together, and recomputes none.

    If the pools cannot hold them at full length, each rank's grant is sized to admit `SLACK` times as many.
    """
    footprint = config.footprint
    each = math.ceil(count / ranks)
    peak_bytes = each * footprint.sequence_bytes(isl + osl)
    if each > config.max_batch_size:
        return Need(None, f"Each rank would have to run {each:,} at once. Raise --max-batch-size or --ranks.")
    if peak_bytes <= config.capacity_bytes:
        return Need(0, "They fit in the pools at full length.")
    if config.policy != "max_utilization":
        return Need(
            None, f"They outgrow the pools, and {config.policy} suspends no request. Raise --ranks or the pools' size."
        )
    if each > (most := config.capacity_bytes // footprint.sequence_bytes(isl)):
        return Need(None, f"The pools hold only {ranks * most:,} of their prompts. Raise --ranks or the pools' size.")
    grant_bytes = bisect_left(range(MAX_GRANT_BYTES), SLACK * peak_bytes, key=Admission(config).limit_bytes)
    tokens = config.layout.tokens_in(grant_bytes) + config.layout.block_size
    return Need(ranks * tokens, "All can start at once, and are suspended to host memory when the pools fill.")


def for_agents(count: int, layout: Layout, config: RankConfig | None, ranks: int, context_tokens: int) -> Need:
    """Return the host tier that keeps this many conversations cached between their turns.

    The host tier keeps its copy of the blocks that a rank has loaded, so it must hold every context by itself. None
    is needed if the contexts fill at most half of the pools, which leaves room for imbalance and for old blocks.
    """
    tokens = math.ceil(context_tokens / layout.block_size) * layout.block_size
    if config and 2 * math.ceil(count / ranks) * tokens <= layout.tokens_in(config.capacity_bytes):
        return Need(0, "Their contexts fit in the pools.")
    return Need(count * tokens, "Every conversation then stays cached between its turns.")
