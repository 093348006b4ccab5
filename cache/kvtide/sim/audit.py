"""Checks the ranks' and the host tier's counts against their pages. A message starts with the guarantee's name."""

import numpy as np

from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.pool import ABSENT, PagePool
from kvtide.core.rank.scheduler import Rank


class BrokenGuaranteeError(AssertionError):
    pass


def require(holds: object, guarantee: str) -> None:
    if not holds:
        raise BrokenGuaranteeError(guarantee)


def audit_pool(pool: PagePool, held: list[Ints], in_flight: list[Ints]) -> None:
    """Check a pool against `held` and `in_flight`, which list each page once for each reference to it."""
    ids = len(pool.sizes)
    copies = np.bincount(np.concatenate([NO_INTS, *in_flight]), minlength=ids)
    holders = np.bincount(np.concatenate([NO_INTS, *held]), minlength=ids) + copies
    require((holders == pool.ref_counts).all(), "accounting: every reference has an owner")
    require((copies == pool.copies).all(), "accounting: a page is in flight for as long as its copy")
    used = pool.sizes > 0
    cached = used & (holders == 0)
    require(not holders[~used].any() and pool.keyed[cached].all(), "accounting: a page is free, cached or held")
    counted = [pool.sizes[state].sum() for state in (cached, (holders > 0) & (copies == 0), copies > 0)]
    usage = pool.usage()
    require(counted == [usage.cached, usage.held, usage.in_flight], "accounting: the counts match the pages")
    require(0 <= usage.free == usage.total - sum(counted), "accounting: free + cached + held + in flight = total")
    if len(pool.tenant_bytes):
        require((pool.tenant_bytes == pool.by_tenant(np.arange(ids))).all(), "accounting: each tenant's bytes add up")

    order = pool.offsets[used].argsort()
    starts = pool.offsets[used][order]
    ends = starts + pool.sizes[used][order]
    require((ends[:-1] <= starts[1:]).all(), "bytes: no two pages overlap")
    slabs = starts // pool.slabs.slab_bytes
    within = (slabs == (ends - 1) // pool.slabs.slab_bytes) & (slabs < pool.slabs.count)
    require(within.all(), "budget: a page lies within one committed slab")
    keyed = np.flatnonzero(pool.keyed)
    require((pool.find(pool.keys_of(keyed)) == keyed).all(), "reuse: every stored page is found under its key")


def audit_rank(rank: Rank) -> None:
    sequences = rank.cache.tables
    footprint = rank.config.footprint
    rows = rank.active.admitted
    tables = sequences.tables[:, list(sequences.by_row)]
    suspended = [suspended.pages[suspended.resident] for suspended in rank.cache.offloader.suspended.values()]
    audit_pool(rank.pool, [tables[tables != ABSENT], *suspended], rank.cache.host_client.pages_in_flight())

    require(sequences.reserved_bytes <= rank.config.capacity_bytes, "progress: no more is reserved than the pool has")
    needed = footprint.blocks(np.minimum(sequences.length[rows] - 1, rank.active.final_length[rows]))
    require((sequences.reserved[rows] >= needed).all(), "progress: a sequence reserves its whole prompt at once")
    running = rank.active.running
    shifted = running[sequences.discarded[running] > 0]
    require(
        (sequences.computed[shifted] == sequences.length[shifted] - 1).all(),
        "faults: a shifted context is not recomputed from the tokens that remain",
    )
    states = np.count_nonzero(tables[footprint.states], axis=2)
    require((states <= 2).all(), "accounting: a sequence holds no more states than it reserves")
    counted = sequences.tables[:, rows[~sequences.sharing.exempt[rows]]]
    lasting = np.delete(counted, footprint.sliding, axis=0)
    pages, users = np.unique(lasting[lasting != ABSENT], return_counts=True)
    saved = int(rank.pool.sizes[pages] @ (users - 1))
    reserved = int(footprint.bytes_for(sequences.reserved[rows]).sum()) - saved
    require(reserved == sequences.reserved_bytes, "progress: a shared page is reserved once")


def audit_host(host: SlotManager, budget_bytes: int) -> None:
    held: list[Ints] = []
    for client in host.clients.values():
        suspended = [slots for some in client.suspended.values() for slots in some]
        writing = [op.slots for op in client.ops.values() if op.owner is not None]
        require(
            client.suspended_bytes == sum(map(host.pool.bytes_of, suspended + writing)),
            "accounting: a rank is charged what it holds",
        )
        held += suspended
    in_flight = [op.in_flight() for client in host.clients.values() for op in client.ops.values()]
    audit_pool(host.pool, held, in_flight)
    require(host.pool.total_bytes <= budget_bytes, "budget: the arena stays within it")
