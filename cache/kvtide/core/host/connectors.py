"""What a host tier does for connectors that it need not do for ranks."""

from collections.abc import Callable

from kvtide.core.host.fetch import PageFetcher
from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.eviction import DEPTH_BITS
from kvtide.core.pages.keys import Key
from kvtide.core.protocol import connector
from kvtide.core.protocol.host import COORDINATOR, Complete, KeyState, PrepareLoad, PrepareStore, ReleaseSuspended
from kvtide.core.protocol.rank import Touch
from kvtide.errors import BadMessage

ForCoordinator = connector.Claim | connector.Clear | connector.EngineHello | connector.EngineReport
ForSlots = PrepareStore | PrepareLoad | Complete | Touch | connector.HoldSuspended | ReleaseSuspended
FromConnector = connector.Attach | ForSlots | ForCoordinator


class Connectors:
    """Checks the connectors' operations, relays their reports to the coordinator, and keeps their eviction clock.

    The clock is the coordinator's count of requests. While no engine is a rank, it is a count of the stores.
    The engines that hold their preempted requests' pages here have equal grants, and cannot borrow: the rest of the
    tier is needed for the pages of running requests, which are stored as they fill.
    """

    def __init__(self, slots: SlotManager, fetcher: PageFetcher, send: Callable[[int, object], None]) -> None:
        self.cache_only: set[int] = set()  # those that have a model and will not register as ranks
        self._slots = slots
        self._fetcher = fetcher
        self._send = send
        self._attached: set[int] = set()
        self._registered: set[int] = set()
        self._granted: set[int] = set()
        self._awaited: dict[tuple[int, int], set[Key]] = {}  # pages to hold once they are stored, by client and owner
        self._staging: dict[tuple[int, int], PrepareLoad] = {}  # loads that wait for a lower tier, by client and op
        self._clock = 0

    def attach(self, client: int, attach: connector.Attach, key_state: KeyState) -> None:
        page_bytes = self._slots.page_bytes
        if not set(attach.page_bytes) <= set(page_bytes):
            theirs, ours = (" or ".join(map("{:,}".format, set(sizes))) for sizes in (attach.page_bytes, page_bytes))
            why = (
                f"this engine's pages have {theirs} bytes, and the host tier's have {ours}, as the first engine's had. "
                "Give the engines the same model and settings, or give this one a kvtide of its own."
            )
            self._send(client, connector.Refused(why))
            return
        self._attached.add(client)
        if attach.served and not attach.is_rank:
            self.cache_only.add(client)
        self._send(client, connector.Attached(*self._slots.geometry))
        if key_state.version:
            self._send(client, key_state)

    def check(self, client: int, op: PrepareStore | PrepareLoad) -> None:
        """Raise BadMessage for an operation that would leave the pool's counts wrong."""
        _check_distinct(op)
        if (client, op.op) in self._staging or self._slots.is_open(client, op.op):
            raise BadMessage(f"operation {op.op} is open already")
        if isinstance(op, PrepareStore) and not set(op.sizes.tolist()).issubset(self._slots.page_bytes):
            raise BadMessage("PrepareStore has a page of a size that the host tier has no slots for")

    def store(self, client: int, store: PrepareStore) -> None:
        if not self._registered:
            self._clock += 1
        self._slots.handle(client, store._replace(evict_order=store.evict_order + (self._clock << DEPTH_BITS)))

    async def load(self, client: int, load: PrepareLoad) -> None:
        """Bring the pages up from the lower tiers first. For a rank, the coordinator's Stage has done that."""
        self._staging[client, load.op] = load
        await self._fetcher.stage(load.keys)
        if self._staging.get((client, load.op)) is load:
            del self._staging[client, load.op]
            self._slots.handle(client, load)

    def cancel_load(self, client: int, op: int) -> None:
        self._staging.pop((client, op), None)

    def hold(self, client: int, hold: connector.HoldSuspended) -> None:
        _check_distinct(hold)
        if client in self._granted and (absent := self._slots.hold(client, hold.owner, hold.keys)):
            self._awaited[client, hold.owner] = set(absent)

    def stored(self, keys: list[Key]) -> None:
        """Hold those of these new pages that belong to a preempted request."""
        for (client, owner), awaited in self._awaited.items():
            if not awaited.isdisjoint(keys):
                self._slots.hold(client, owner, [key for key in keys if key in awaited])
                awaited.difference_update(keys)

    def release(self, client: int, release: ReleaseSuspended) -> None:
        self._awaited.pop((client, release.owner), None)
        self._slots.handle(client, release)

    def touch(self, touch: Touch) -> None:
        self._clock = max(self._clock, touch.clock)
        if len(set(touch.keys)) == len(touch.keys):  # the coordinator passes on whatever keys an engine has reported
            order = touch.evict_order + (self._clock << DEPTH_BITS)
            self._slots.pool.touch(touch.keys, len(self._slots.page_bytes), order, touch.known_blocks)

    def relay(self, client: int, message: ForCoordinator) -> None:
        if isinstance(message, connector.EngineHello | connector.EngineReport):
            self._registered.add(client)
        if isinstance(message, connector.EngineHello) and message.holds_preempted and client not in self._granted:
            self._granted.add(client)
            self._slots.share_among(len(self._granted))
        self._send(COORDINATOR, connector.Relayed(client, message, self._clock))

    def broadcast(self, key_state: KeyState) -> None:
        for client in self._attached:
            self._send(client, key_state)

    def detach(self, client: int) -> None:
        self._staging = {(other, op): load for (other, op), load in self._staging.items() if other != client}
        self._attached.discard(client)
        self.cache_only.discard(client)
        if client in self._granted:
            self._granted.remove(client)
            self._awaited = {(other, owner): keys for (other, owner), keys in self._awaited.items() if other != client}
            for owner in list(self._slots.clients[client].suspended):
                self._slots.handle(client, ReleaseSuspended(owner, []))
            self._slots.share_among(len(self._granted) or 1)
        if client in self._registered:
            self._registered.remove(client)
            self._send(COORDINATOR, connector.Relayed(client, None, self._clock))

    def coordinator_changed(self) -> None:
        for client in self._registered:
            self._send(client, connector.Reregister())
        self._registered.clear()


def _check_distinct(message: PrepareStore | PrepareLoad | connector.HoldSuspended) -> None:
    if len(set(message.keys)) < len(message.keys):
        raise BadMessage(f"{type(message).__name__} names a page twice")
