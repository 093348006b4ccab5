"""The bytes that Python takes for each cached block, once a tier has been filled three times over."""

import gc
import tracemalloc

import numpy as np
from numpy.random import default_rng

from kvtide.core.batch import Sampled
from kvtide.core.config import RankConfig
from kvtide.core.coordinator.prefix_directory import PrefixDirectory
from kvtide.core.host.slots import SlotManager
from kvtide.core.packing import default_packing
from kvtide.core.protocol.host import Complete, HostReport, HostState, PrepareStore
from kvtide.core.protocol.rank import Offer
from kvtide.core.protocol.request import new_request
from kvtide.core.rank.scheduler import Rank
from kvtide.layout.groups import Group, Layout
from kvtide_service.net import wire

LAYOUT = Layout((Group("full", tuple(range(32)), 8, 128),), 32, "bf16", 2048, 128_000)
PROMPT_BLOCKS = 32


def _request(handle):
    tokens = default_rng(handle).integers(LAYOUT.vocab_size, size=PROMPT_BLOCKS * 32, dtype=np.uint32)
    return new_request(handle, tokens, 1, bytes(32), LAYOUT.block_size, reuse=True)


def _device(blocks):
    rank = Rank(RankConfig(LAYOUT, blocks * LAYOUT.block_bytes, max_batch_size=1), 1)

    def store(request):
        rank.handle(Offer(request, request.handle))
        actions = rank.schedule(0.0)
        rank.commit(actions.batch, Sampled(np.ones(1, np.int64), np.ones(1, np.uint32)))
        report = rank.poll().report
        return report._replace(changes=actions.report.changes + report.changes)

    return rank, store


def _host(blocks):
    packing = default_packing(LAYOUT, "cpu")
    tier = SlotManager(
        1, packing.geometry(LAYOUT.page_bytes, blocks * LAYOUT.block_bytes), LAYOUT.page_bytes, 1, packing
    )
    tier.join(0)
    tier.committed(tier.geometry.slabs)

    def store(request):
        tier.handle(0, PrepareStore(request.handle, request.keys, np.full(PROMPT_BLOCKS, LAYOUT.block_bytes), None))
        tier.handle(0, Complete(request.handle, written=True))
        return HostReport(1, HostState(), tier.pool.take_changes())

    return tier, store


def _traced_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def _weigh(make, blocks):
    tracemalloc.start()
    (core, store), directory, decoder = make(blocks), PrefixDirectory(), wire.decoder()
    tier = directory.add_tier()
    for handle in range(1, 3 * blocks // PROMPT_BLOCKS):
        decoder.feed(wire.encode(store(_request(handle))))  # as in the service, so the two ends share no key
        directory.apply(tier, next(decoder).changes)
        core.pool.take_effects()
    del decoder
    cached, with_table = core.pool.cached_bytes // LAYOUT.block_bytes, _traced_bytes()
    if isinstance(core, Rank):
        del core.cache.tables.successors
    both = _traced_bytes()
    del directory
    own = _traced_bytes()
    tracemalloc.stop()
    return [size / cached for size in (own, both - own, both, with_table)]


def bytes_per_block(blocks):
    """By tier: what its process's core holds, what the coordinator holds for it, both, and with the successors."""
    return {"device": _weigh(_device, blocks), "host": _weigh(_host, blocks)}
