"""Acting on the hints that requests bring to an engine behind a connector."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.retention import MAX_BLOCKS, MAX_RANGES, Range, RetainedRange, Retention
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.pages.keys import Key
from kvtide.core.policy.quotas import USUAL_PRIORITY
from kvtide.core.protocol.connector import Hint
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.request import Request

RETAINED_PRIORITY = 70
EVICT_FIRST_S = 60.0  # for how long invalidated blocks have the lowest priority
TENANT_PART, SALT_PART = 1 / 2, 1 / 4  # of a tenant's limits for Retain, that hints may take: all, and one salt's


class Blocks(NamedTuple):
    """The blocks of a request that has ended."""

    scope: Scope
    request: Request  # with the keys of its answer too, and without its tokens
    block_size: int
    own_from: int  # the first token that was not cached before it, or before its earlier turns


class Hinted(NamedTuple):
    name: str  # empty if it cannot be released
    blocks: Blocks
    retained: RetainedRange


class EngineHints:
    """An engine takes hints from anyone who reaches it. So they act only within the request's own tenant and salt."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._hinted = defaultdict[str, list[Hinted]](list)  # by tenant

    def apply(
        self, model: ServedModel, entry: RequestState, hints: Sequence[Hint], keys: list[Key], now_s: float
    ) -> None:
        """Act on the hints of a request that has ended. `keys` are those of its prompt and its answer."""
        scope = entry.scope
        request = entry.request._replace(keys=keys, tokens=entry.request.tokens[:0].copy())
        own = Blocks(scope, request, entry.block_size, entry.hit.tokens)
        for hint in hints:
            earlier = self._release(scope, hint.name, now_s)
            if hint.action == "retain":
                own_from = min(own.own_from, earlier.own_from) if earlier else own.own_from
                self._set(hint.name, own._replace(own_from=own_from), RETAINED_PRIORITY, hint.ttl_s, now_s)
            elif hint.action == "invalidate" and (blocks := earlier if hint.name else own):
                self._set("", blocks, 0, EVICT_FIRST_S, now_s)
        for name, action in {hint.name: hint.action for hint in hints}.items():
            if name and action != "retain":
                model.end_session(scope.tenant, name, salt=scope.salt)

    def _release(self, scope: Scope, name: str, now_s: float) -> Blocks | None:
        """Undo the retain of this name, and return its blocks."""
        for one in self._in_force(scope.tenant):
            if name and (one.name, one.blocks.scope.salt) == (name, scope.salt):
                self._retain(one.blocks, USUAL_PRIORITY, 0, now_s)
                return one.blocks
        return None

    def _set(self, name: str, blocks: Blocks, priority: int, duration_s: float, now_s: float) -> None:
        """Give blocks a priority, unless a range ends with them already or the hints have reached their limits."""
        keys, ranges = blocks.request.keys, self._retention.ranges
        hinted = self._in_force(blocks.scope.tenant)
        of_salt = [one for one in hinted if one.blocks.scope.salt == blocks.scope.salt]
        if keys and keys[-1] not in ranges and _fits(keys, hinted, TENANT_PART) and _fits(keys, of_salt, SALT_PART):
            self._retain(blocks, priority, duration_s, now_s)
            if retained := ranges.get(keys[-1]):
                hinted.append(Hinted(name, blocks, retained))

    def _retain(self, blocks: Blocks, priority: int, duration_s: float, now_s: float) -> None:
        """A high priority reaches back to the start of the prompt by itself. A low one spares what was shared."""
        start = blocks.own_from if priority < USUAL_PRIORITY else 0
        tokens = Range(start, len(blocks.request.keys) * blocks.block_size, priority, duration_s)
        self._retention.retain(blocks.scope.tenant, blocks.request, [tokens], blocks.block_size, now_s)

    def _in_force(self, tenant: str) -> list[Hinted]:
        """Forget the ranges that have expired, or have been replaced or invalidated. Returns the others."""
        ranges, hinted = self._retention.ranges, self._hinted[tenant]
        hinted[:] = [one for one in hinted if ranges.get(one.retained.keys[-1]) is one.retained]
        return hinted


def _fits(keys: list[Key], hinted: list[Hinted], part: float) -> bool:
    blocks = len(keys) + sum(len(one.blocks.request.keys) for one in hinted)
    return len(hinted) < part * MAX_RANGES and blocks <= part * MAX_BLOCKS
