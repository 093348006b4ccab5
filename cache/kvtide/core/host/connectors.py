"""A host tier's side of the connectors: it keeps time for them, and passes on what is meant for the coordinator."""

import numpy as np

from kvtide.core.host.tier import HostTier
from kvtide.core.pages.eviction import DEPTH_BITS
from kvtide.core.pages.keys import page_keys
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.connector import (
    Attach,
    Attached,
    Claim,
    Clear,
    EngineHello,
    EngineReport,
    Refused,
    Relayed,
    Reregister,
    Touch,
)
from kvtide.core.protocol.host import NO_KEY_STATE, Complete, KeyState, PrepareLoad, PrepareStore
from kvtide.core.protocol.rank import EvictionConfig
from kvtide.errors import BadMessage

FromConnector = PrepareStore | PrepareLoad | Complete | Attach | Touch | Claim | Clear | EngineHello | EngineReport
ToEngine = Attached | Refused | Reregister | KeyState


class Relay:
    """Time is the coordinator's count of requests. While none come that way, it is a count of the stores."""

    def __init__(self, tier: HostTier, page_bytes: tuple[int, ...]) -> None:
        self._to_engines: list[tuple[int, ToEngine]] = []
        self._to_coordinator: list[Relayed] = []
        self._tier, self._page_bytes = tier, page_bytes
        self._registered: set[int] = set()
        self._attached: set[int] = set()
        self.cache_only: set[int] = set()
        self._clock, self._key_state = 0, NO_KEY_STATE

    def check_op(self, client: int, op: PrepareStore | PrepareLoad) -> None:
        """Raise BadMessage for an ask that would leave the ledger's counts wrong."""
        if len(set(op.keys)) < len(op.keys):
            raise BadMessage(f"{type(op).__name__} names a page twice")
        if self._tier.is_open(client, op.op):
            raise BadMessage(f"ask {op.op} is open already")
        if isinstance(op, PrepareStore) and not set(op.sizes.tolist()).issubset(self._page_bytes):
            raise BadMessage("Reserve has a page of a size that the host tier is not cut for")

    def handle(self, client: int, message: FromConnector | EvictionConfig) -> None:
        if isinstance(message, PrepareStore | PrepareLoad):
            self.check_op(client, message)
        match message:
            case Attach():
                self._attach(client, message)
            case EngineHello() | EngineReport():
                self._registered.add(client)
                self._to_coordinator.append(Relayed(client, message, self._clock))
            case Claim() | Clear():
                self._to_coordinator.append(Relayed(client, message, self._clock))
            case Touch():
                self._keep(message)
            case PrepareStore():
                self._clock += not self._registered
                self._tier.handle(
                    client, message._replace(evict_order=message.evict_order + (self._clock << DEPTH_BITS))
                )
            case _:
                self._tier.handle(client, message)

    def take(self) -> tuple[list[tuple[int, ToEngine]], list[Relayed]]:
        """What is to be sent to clients, and to the coordinator."""
        taken, self._to_engines, self._to_coordinator = (self._to_engines, self._to_coordinator), [], []
        return taken

    def remember(self, key_state: KeyState) -> None:
        """The coordinator's latest. Engines make their keys from it."""
        self._key_state = key_state
        self._to_engines += [(client, key_state) for client in self._attached]

    def leave(self, client: int) -> None:
        self._attached.discard(client)
        self.cache_only.discard(client)
        if client in self._registered:
            self._registered.remove(client)
            self._to_coordinator.append(Relayed(client, None, self._clock))

    def coordinator_changed(self) -> None:
        self._to_engines += [(client, Reregister()) for client in self._registered]
        self._registered.clear()

    def _keep(self, keep: Touch) -> None:
        self._clock, pool = max(self._clock, keep.clock), self._tier.pool
        until = keep.evict_order + (self._clock << DEPTH_BITS)
        if len(set(keep.keys)) < len(keep.keys):  # the coordinator passes on whatever keys an engine has reported
            return
        for group in range(len(self._page_bytes)):
            pages = pool.find(page_keys(keep.keys, group))
            blocks = np.flatnonzero(pages != ABSENT)
            pool.hold(pages := pages[blocks])
            new = blocks >= keep.known_blocks  # these were stored before their stay was known, and it may be short
            pool.set_evict_order(pages[new], until[blocks[new]])
            pool.raise_evict_order(pages, until[blocks])
            pool.release(pages)

    def _attach(self, client: int, attach: Attach) -> None:
        if set(attach.page_bytes) <= set(self._page_bytes):
            self._attached.add(client)
            if attach.served and not attach.is_rank:
                self.cache_only.add(client)
            self._to_engines.append((client, Attached(*self._tier.geometry)))
            self._to_engines += [(client, self._key_state)] if self._key_state.version else []
            return
        theirs, ours = (" or ".join(map("{:,}".format, set(sizes))) for sizes in (attach.page_bytes, self._page_bytes))
        why = (
            f"this engine's pages have {theirs} bytes, and the host tier is cut for {ours}, as the first engine had. "
            "Give the engines the same model and settings, or give this one a kvtide of its own."
        )
        self._to_engines.append((client, Refused(why)))
