"""The promises about the books, checked from first principles."""

import numpy as np

from kvtide.core.arrays import NO_INTS, Ints
from kvtide.core.host import HostTier
from kvtide.core.ledger import ABSENT, Ledger
from kvtide.core.rank import Rank


class BrokenPromiseError(AssertionError):
    pass


def require(holds: object, promise: str) -> None:
    if not holds:
        raise BrokenPromiseError(promise)


def audit_ledger(ledger: Ledger, held: list[Ints], in_flight: list[Ints]) -> None:
    """`held` and `in_flight` list the pages that anyone claims to hold, once for each hold."""
    ids = len(ledger.sizes)
    copies = np.bincount(np.concatenate([NO_INTS, *in_flight]), minlength=ids)
    holders = np.bincount(np.concatenate([NO_INTS, *held]), minlength=ids) + copies
    require((holders == ledger.holders).all(), "ledger: every hold has a holder")
    require((copies == ledger.copies).all(), "ledger: a page is in flight for as long as its copy")
    used = ledger.sizes > 0
    cached = used & (holders == 0)
    require(not holders[~used].any() and ledger.keyed[cached].all(), "ledger: a page is free, cached or held")
    states = ledger.sizes[cached], ledger.sizes[(holders > 0) & (copies == 0)], ledger.sizes[copies > 0]
    usage = ledger.usage()
    require([int(sizes.sum()) for sizes in states] == list(usage[1:4]), "ledger: the counts match the pages")
    require(usage.free >= 0 and sum(usage[:4]) == usage.total, "ledger: free + cached + held + in flight = total")
    if len(ledger.tenant_bytes):
        require((ledger.tenant_bytes == ledger.by_tenant(np.arange(ids))).all(), "ledger: each tenant's bytes add up")

    order = ledger.offsets[used].argsort()
    starts, sizes, slab_bytes = ledger.offsets[used][order], ledger.sizes[used][order], ledger.slabs.slab_bytes
    require(((starts + sizes)[:-1] <= starts[1:]).all(), "bytes: no two pages overlap")
    slabs = starts // slab_bytes
    within = (slabs == (starts + sizes - 1) // slab_bytes) & (slabs < ledger.slabs.count)
    require(within.all(), "budget: a page lies within one committed slab")
    keyed = np.flatnonzero(ledger.keyed)
    require((ledger.find(ledger.keys_of(keyed)) == keyed).all(), "reuse: every stored page is found under its key")


def audit_rank(rank: Rank) -> None:
    sequences, footprint, rows = rank.sequences, rank.config.footprint, rank.roster.admitted
    tables = sequences.tables[:, list(sequences.by_row)]
    parked = [parked.pages[parked.resident] for parked in rank.offloader.parked.values()]
    audit_ledger(rank.ledger, [tables[tables != ABSENT], *parked], rank.transfers.pages_in_flight())

    capacity = rank.config.capacity_bytes
    require(sequences.promised_bytes <= capacity, "progress: no more is promised than the pool has")
    require(
        (
            sequences.promised[rows]
            >= footprint.blocks(np.minimum(sequences.length[rows] - 1, rank.roster.final[rows]))
        ).all(),
        "progress: a sequence is promised its whole prompt at once",
    )
    running = rank.roster.running
    shifted = running[sequences.discarded[running] > 0]
    require(
        (sequences.computed[shifted] == sequences.length[shifted] - 1).all(),
        "faults: a shifted context is not recomputed from the tokens that remain",
    )
    counted = sequences.tables[:, rows[~sequences.sharing.exempt[rows]]]
    lasting = np.delete(counted, footprint.sliding, axis=0)
    pages, users = np.unique(lasting[lasting != ABSENT], return_counts=True)
    saved = int(rank.ledger.sizes[pages] @ (users - 1))
    promised = int(footprint.bytes_for(sequences.promised[rows]).sum()) - saved
    require(promised == sequences.promised_bytes, "progress: a shared page is promised once")


def audit_host(host: HostTier, budget_bytes: int) -> None:
    held: list[Ints] = []
    for client in host.clients.values():
        parked = [slots for some in client.parked.values() for slots in some]
        writing = [ask.slots for ask in client.asks.values() if ask.owner is not None]
        require(
            client.parked_bytes == sum(map(host.ledger.bytes_of, parked + writing)),
            "ledger: a rank is charged what it holds",
        )
        held += parked
    in_flight = [ask.in_flight() for client in host.clients.values() for ask in client.asks.values()]
    audit_ledger(host.ledger, held, in_flight)
    require(host.ledger.total_bytes <= budget_bytes, "budget: the arena stays within it")
