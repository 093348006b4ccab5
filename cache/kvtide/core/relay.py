"""A host tier's side of the connectors: it keeps time for them, and passes on what is meant for the coordinator."""

import numpy as np

from kvtide.core.connected import (
    Again,
    Attach,
    Attached,
    Claim,
    Clear,
    EngineHello,
    EngineReport,
    Keep,
    Refused,
    Relayed,
)
from kvtide.core.eviction import DEPTH_BITS
from kvtide.core.host import HostTier
from kvtide.core.keys import page_keys
from kvtide.core.ledger import ABSENT
from kvtide.core.messages import NO_MEMO, Acquire, Done, Memo, Reserve, Terms
from kvtide.errors import BadMessage

FromConnector = Reserve | Acquire | Done | Attach | Keep | Claim | Clear | EngineHello | EngineReport
ToEngine = Attached | Refused | Again | Memo


class Relay:
    """Time is the coordinator's count of requests. While none come that way, it is a count of the stores."""

    def __init__(self, tier: HostTier, page_bytes: tuple[int, ...]) -> None:
        self._to_engines: list[tuple[int, ToEngine]] = []
        self._to_coordinator: list[Relayed] = []
        self._tier, self._page_bytes = tier, page_bytes
        self._registered: set[int] = set()
        self._attached: set[int] = set()
        self._clock, self._memo = 0, NO_MEMO

    def check_ask(self, client: int, ask: Reserve | Acquire) -> None:
        """Raise BadMessage for an ask that would leave the ledger's counts wrong."""
        if len(set(ask.keys)) < len(ask.keys):
            raise BadMessage(f"{type(ask).__name__} names a page twice")
        if self._tier.is_open(client, ask.ask):
            raise BadMessage(f"ask {ask.ask} is open already")
        if isinstance(ask, Reserve) and not set(ask.sizes.tolist()).issubset(self._page_bytes):
            raise BadMessage("Reserve has a page of a size that the host tier is not cut for")

    def handle(self, client: int, message: FromConnector | Terms) -> None:
        if isinstance(message, Reserve | Acquire):
            self.check_ask(client, message)
        match message:
            case Attach():
                self._attach(client, message)
            case EngineHello() | EngineReport():
                self._registered.add(client)
                self._to_coordinator.append(Relayed(client, message, self._clock))
            case Claim() | Clear():
                self._to_coordinator.append(Relayed(client, message, self._clock))
            case Keep():
                self._keep(message)
            case Reserve():
                self._clock += not self._registered
                self._tier.handle(client, message._replace(until=message.until + (self._clock << DEPTH_BITS)))
            case _:
                self._tier.handle(client, message)

    def take(self) -> tuple[list[tuple[int, ToEngine]], list[Relayed]]:
        """What is to be sent to clients, and to the coordinator."""
        taken, self._to_engines, self._to_coordinator = (self._to_engines, self._to_coordinator), [], []
        return taken

    def remember(self, memo: Memo) -> None:
        """The coordinator's latest. Engines make their keys from it."""
        self._memo = memo
        self._to_engines += [(client, memo) for client in self._attached]

    def leave(self, client: int) -> None:
        self._attached.discard(client)
        if client in self._registered:
            self._registered.remove(client)
            self._to_coordinator.append(Relayed(client, None, self._clock))

    def coordinator_changed(self) -> None:
        self._to_engines += [(client, Again()) for client in self._registered]
        self._registered.clear()

    def _keep(self, keep: Keep) -> None:
        self._clock, ledger = max(self._clock, keep.clock), self._tier.ledger
        until = keep.until + (self._clock << DEPTH_BITS)
        if len(set(keep.keys)) < len(keep.keys):  # the coordinator passes on whatever keys an engine has reported
            return
        for group in range(len(self._page_bytes)):
            pages = ledger.find(page_keys(keep.keys, group))
            blocks = np.flatnonzero(pages != ABSENT)
            ledger.hold(pages := pages[blocks])
            new = blocks >= keep.known_blocks  # these were stored before their stay was known, and it may be short
            ledger.until[pages[new]] = until[blocks[new]]
            ledger.keep(pages, until[blocks])
            ledger.release(pages)

    def _attach(self, client: int, attach: Attach) -> None:
        if set(attach.page_bytes) <= set(self._page_bytes):
            self._attached.add(client)
            self._to_engines.append((client, Attached(*self._tier.geometry)))
            self._to_engines += [(client, self._memo)] if self._memo.version else []
            return
        theirs, ours = (" or ".join(map("{:,}".format, set(sizes))) for sizes in (attach.page_bytes, self._page_bytes))
        why = (
            f"this engine's pages have {theirs} bytes, and the host tier is cut for {ours}, as the first engine had. "
            "Give the engines the same model and settings, or give this one a kvtide of its own."
        )
        self._to_engines.append((client, Refused(why)))
