"""The part of a host tier that serves connectors. Hosted ranks do not use it."""

from collections.abc import Awaitable, Callable

from kvtide.core.host.slots import Shape, SlotManager
from kvtide.core.packing import RAW, Packing
from kvtide.core.pages.eviction import DEPTH_BITS
from kvtide.core.pages.keys import Key
from kvtide.core.pages.slabs import SHARED_SLAB_BYTES, SHARED_SLABS
from kvtide.core.protocol import connector
from kvtide.core.protocol.host import COORDINATOR, KeyState, PrepareLoad, PrepareStore, ReleaseSuspended
from kvtide.core.protocol.rank import Touch
from kvtide.errors import BadMessage

MAX_SLAB_PAGES = 1 << 22  # the tier lists the free places of a slab
REFUSAL_TICKS = 10  # how long a refusal stays in the status. A refused engine retries sooner than that
MAX_REFUSALS = 64


class Connectors:
    """Checks the connectors' operations, relays their reports to the coordinator, and keeps their eviction clock.

    The clock is the coordinator's count of requests. The stores of engines that are not ranks advance it too.
    The engines that hold their preempted requests' pages here have equal grants, and cannot borrow: the rest of the
    tier is needed for the pages of running requests, which are stored as they fill.
    """

    def __init__(
        self,
        slots: SlotManager,
        load_from_below: Callable[[PrepareLoad], Awaitable[None]],
        send: Callable[[int, object], None],
    ) -> None:
        self.cache_only: dict[int, connector.Attach] = {}  # those that have a model and will not register as ranks
        self.refusals: dict[str, int] = {}  # each cause, with the ticks for which it is still reported
        self._slots = slots
        self._load_from_below = load_from_below
        self._send = send
        self._attached: set[int] = set()
        self._registered: set[int] = set()
        self._granted: set[int] = set()
        self._awaited: dict[tuple[int, int], set[Key]] = {}  # pages to hold once they are stored, by client and owner
        self._staging: dict[tuple[int, int], PrepareLoad] = {}  # loads that wait for a lower tier, by client and op
        self._clock = 0

    def attach(self, client: int, attach: connector.Attach, key_state: KeyState) -> None:
        if why := _why_unfit(attach, self._slots.geometry.slab_bytes):
            self.refused(why)
            self._send(client, connector.Refused(why))
            return
        self._attached.add(client)
        self._slots.attach(client, Shape(attach.page_bytes, _packing_of(attach)))
        if attach.served and not attach.is_rank:
            self.cache_only[client] = attach
            self._send(COORDINATOR, connector.Relayed(client, attach, self._clock))
        self._send(client, connector.Attached(*self._slots.geometry))
        if key_state.version:
            self._send(client, key_state)

    def refused(self, why: str) -> None:
        if why in self.refusals or len(self.refusals) < MAX_REFUSALS:
            self.refusals[why] = REFUSAL_TICKS

    def tick(self) -> None:
        self.refusals = {why: ticks - 1 for why, ticks in self.refusals.items() if ticks > 1}

    def check(self, client: int, op: PrepareStore | PrepareLoad) -> None:
        """Raise BadMessage for an operation that would leave the pool's counts wrong."""
        _check_distinct(op)
        if (client, op.op) in self._staging or self._slots.is_open(client, op.op):
            raise BadMessage(f"operation {op.op} is open already")
        if isinstance(op, PrepareStore) and set(op.sizes.tolist()).difference(self._slots.shape_of(client).page_bytes):
            raise BadMessage("PrepareStore has a page of a size that the host tier has no slots for: Attach lacked it")

    def store(self, client: int, store: PrepareStore) -> None:
        if client in self.cache_only or not self._registered:
            self._clock += 1
        self._slots.handle(client, store._replace(evict_order=store.evict_order + (self._clock << DEPTH_BITS)))

    async def load(self, client: int, load: PrepareLoad) -> None:
        """Answer a load once its pages have been read from the lower tiers. Hosted ranks get a Stage for that."""
        self._staging[client, load.op] = load
        await self._load_from_below(load)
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
            self._slots.pool.touch(touch.keys, self._slots.groups, order, touch.known_blocks)

    def relay(self, client: int, message: connector.ForCoordinator) -> None:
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
        if client in self._granted:
            self._granted.remove(client)
            self._awaited = {(other, owner): keys for (other, owner), keys in self._awaited.items() if other != client}
            for owner in list(self._slots.clients[client].suspended):
                self._slots.handle(client, ReleaseSuspended(owner, []))
            self._slots.share_among(len(self._granted) or 1)
        if self.cache_only.pop(client, None) or client in self._registered:
            self._registered.discard(client)
            self._send(COORDINATOR, connector.Relayed(client, None, self._clock))

    def coordinator_changed(self) -> None:
        for client in self._registered:
            self._send(client, connector.Reregister())
        self._registered.clear()
        for client, attach in self.cache_only.items():
            self._send(COORDINATOR, connector.Relayed(client, attach, self._clock))


def _packing_of(attach: connector.Attach) -> Packing:
    """A CPU packs many times more slowly than it copies, so only bf16 on CUDA is packed."""
    served = attach.served
    packs = served.device.startswith("cuda") and served.paging.kv_dtype == "bf16" if served else attach.packs
    return Packing.of_sizes(attach.page_bytes) if packs else RAW


def _why_unfit(attach: connector.Attach, slab_bytes: int) -> str:
    """Return why slabs of this size cannot hold an engine's pages, or "" if they can."""
    engine = f"an engine of {attach.served.name!r:.200}" if attach.served else "an engine"
    least_bytes = -(-slab_bytes // MAX_SLAB_PAGES)
    for size in attach.page_bytes:
        if not least_bytes <= size <= slab_bytes:
            advice = f"Give the engine {'larger' if size < least_bytes else 'smaller'} blocks"
            if slab_bytes < size <= SHARED_SLAB_BYTES:
                advice += f", or start kvtide with a --host-size of {SHARED_SLABS * -(-size >> 20)}MiB or more"
            sizes = f"{least_bytes:,} to {slab_bytes:,}"
            return f"{engine} has pages of {size:,} bytes, and the host tier takes {sizes}. {advice}."
    return ""


def _check_distinct(message: PrepareStore | PrepareLoad | connector.HoldSuspended) -> None:
    if len(set(message.keys)) < len(message.keys):
        raise BadMessage(f"{type(message).__name__} names a page twice")
