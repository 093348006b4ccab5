"""Invalidation by construction: every key descends from an epoch, and to invalidate is to begin a new one."""

import math
from array import array
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import numpy as np

from kvtide.core.arrays import Ints
from kvtide.core.forecast import Visit
from kvtide.core.keys import Key, chain, digest, root_key
from kvtide.core.labels import ADAPTER, DEAD, SALT, TENANT, TENANT_SHIFT, label_of
from kvtide.core.messages import Memo
from kvtide.core.queue import Entry, Scope

BY_SALT, BY_ADAPTER, BY_MODEL = TENANT | SALT, TENANT | ADAPTER, 0
MASKS = BY_SALT, BY_ADAPTER, TENANT, BY_MODEL
EXPLAIN_S = 600.0  # for how long misses are traced to an invalidation, which takes a second hash of the prompt


class Epoch(NamedTuple):
    serial: int = 0
    previous: int = 0
    began_s: float = -math.inf
    row: int = 0  # in the table


class Epochs:
    """An epoch belongs to a part of a label, so a tenant has at most 2 x 65,536 of them.

    They count up from the coordinator's incarnation. So a successor that cannot `restore` them revives nothing.
    """

    def __init__(self, tenants: Iterable[str], incarnation: int, block_size: int) -> None:
        self._tenants = {name: index for index, name in enumerate(tenants)}
        self._block_size, self._serials = block_size, count(incarnation)
        self._epochs: dict[tuple[int, int], Epoch] = {}  # by a mask, and a label's bits under it
        self._table = array("q")  # the same, as a Memo has it
        self.begin(0, BY_MODEL, -math.inf)

    @property
    def tenants(self) -> tuple[str, ...]:
        return tuple(self._tenants)

    def table(self) -> Ints:
        return np.array(self._table, np.int64)

    def restore(self, memo: Memo) -> None:
        """Go on from an earlier coordinator's epochs. A new tenant begins one, in case its name was used before."""
        rows = memo.epochs.reshape(-1, 3).tolist()
        self._serials = count(max(next(self._serials), *(serial + 1 for _, _, serial in rows)))
        self._epochs, self._table = {}, array("q")
        for mask, bits, serial in rows:
            if mask in (BY_MODEL, DEAD):
                self._set(mask, bits, serial, -math.inf)
            elif (tenant := self._tenants.get(memo.tenants[bits >> TENANT_SHIFT])) is not None:
                self._set(mask, tenant << TENANT_SHIFT | bits & ~TENANT, serial, -math.inf)
        self.begin(DEAD, DEAD, -math.inf)  # it covers nobody, and keeps a departed tenant's serials from coming again
        for name, tenant in self._tenants.items():
            if name not in memo.tenants:
                self.begin(tenant << TENANT_SHIFT, TENANT, -math.inf)

    def label(self, scope: Scope) -> int:
        return label_of(self._tenants[scope.tenant], scope.salt, scope.adapter)

    def root(self, scope: Scope) -> Key:
        return _root(scope, max(self._of(self.label(scope))).serial)

    def begin(self, label: int, mask: int, now_s: float) -> None:
        """Give new keys to every scope whose label agrees with this one under the mask."""
        self._set(mask, label & mask, next(self._serials), now_s)

    def catch_up(self, entry: Entry) -> None:
        """Before an invalidated request is offered: one that has started keeps its own KV, and leaves none behind."""
        if entry.started:
            entry.request = entry.request._replace(label=DEAD)
        else:
            root = self.root(entry.scope)
            entry.request, entry.stale = entry.request._replace(root=root, keys=self._keys(entry, root)), False

    def explain(self, entry: Entry, visit: Visit, now_s: float) -> Visit:
        """The history knows a prompt from before an invalidation only by the keys that it had then."""
        if now_s > self._latest_s + EXPLAIN_S or not entry.request.keys:
            return visit
        *others, current = sorted(self._of(entry.request.label))
        if now_s > current.began_s + EXPLAIN_S:
            return visit
        former = _root(entry.scope, max([current.previous, *(epoch.serial for epoch in others)]))
        seen_tokens = visit.history.seen_blocks(self._keys(entry, former)) * self._block_size
        return visit._replace(seen_tokens=seen_tokens, invalidated=True) if seen_tokens > visit.seen_tokens else visit

    def _set(self, mask: int, bits: int, serial: int, now_s: float) -> None:
        was = self._epochs.get((mask, bits), Epoch(row=len(self._table)))
        self._epochs[mask, bits], self._latest_s = Epoch(serial, was.serial, now_s, was.row), now_s
        self._table[was.row : was.row + 3] = array("q", (mask, bits, serial))

    def _of(self, label: int) -> list[Epoch]:
        return [epoch for mask in MASKS if (epoch := self._epochs.get((mask, label & mask)))]

    def _keys(self, entry: Entry, root: Key) -> list[Key]:
        return chain(root, entry.request.tokens[: len(entry.request.keys) * self._block_size], self._block_size)


def _root(scope: Scope, epoch: int) -> Key:
    return root_key(digest(scope.model, scope.tenant.encode(), b"%d" % epoch), scope.salt, scope.adapter.encode())
