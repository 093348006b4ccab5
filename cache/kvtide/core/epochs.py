"""Invalidation by construction: every key descends from an epoch, and to invalidate is to begin a new one."""

import math
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from kvtide.core.forecast import Visit
from kvtide.core.keys import Key, chain, digest, root_key
from kvtide.core.labels import ADAPTER, DEAD, SALT, TENANT, label_of
from kvtide.core.queue import Entry, Scope

BY_SALT, BY_ADAPTER, BY_MODEL = TENANT | SALT, TENANT | ADAPTER, 0
EXPLAIN_S = 600.0  # for how long misses are traced to an invalidation, which takes a second hash of the prompt


class Epoch(NamedTuple):
    serial: int = 0
    previous: int = 0
    began_s: float = -math.inf


class Epochs:
    """An epoch belongs to a part of a label, so a tenant has at most 2 x 65,536 of them.

    They count up from the coordinator's incarnation. So its successor, which knows none of them, revives nothing.
    """

    def __init__(self, tenants: Iterable[str], incarnation: int, block_size: int) -> None:
        self._tenants = {name: index for index, name in enumerate(tenants)}
        self._block_size, self._serials = block_size, count(incarnation)
        self._epochs = {(BY_MODEL, 0): Epoch(next(self._serials))}  # by a mask, and a label's bits under it
        self._latest_s = -math.inf

    def label(self, scope: Scope) -> int:
        return label_of(self._tenants[scope.tenant], scope.salt, scope.adapter)

    def root(self, scope: Scope) -> Key:
        return _root(scope, max(self._of(self.label(scope))).serial)

    def begin(self, label: int, mask: int, now_s: float) -> None:
        """Give new keys to every scope whose label agrees with this one under the mask."""
        previous = self._epochs.get((mask, label & mask), Epoch()).serial
        self._epochs[mask, label & mask], self._latest_s = Epoch(next(self._serials), previous, now_s), now_s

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

    def _of(self, label: int) -> list[Epoch]:
        return [epoch for mask in (BY_SALT, BY_ADAPTER, BY_MODEL) if (epoch := self._epochs.get((mask, label & mask)))]

    def _keys(self, entry: Entry, root: Key) -> list[Key]:
        return chain(root, entry.request.tokens[: len(entry.request.keys) * self._block_size], self._block_size)


def _root(scope: Scope, epoch: int) -> Key:
    return root_key(digest(scope.model, scope.tenant.encode(), b"%d" % epoch), scope.salt, scope.adapter.encode())
