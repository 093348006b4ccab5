"""A device's KV cache without a scheduler, like vLLM's KVCacheManager. `Rank` and `KVCache` each have one."""

from collections import Counter
from typing import NamedTuple

from kvtide.core.batch import Batch
from kvtide.core.config import RankConfig
from kvtide.core.pages.pool import Effect
from kvtide.core.protocol.copy import Copy
from kvtide.core.protocol.host import ToHost
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import RankReport
from kvtide.core.protocol.request import Request
from kvtide.core.rank import edits
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.host_client import HostClient, HostInput
from kvtide.core.rank.offload import Offloader
from kvtide.core.rank.onboard import Onboarding


class Actions(NamedTuple):
    """What the driver must do, in this order."""

    effects: list[Effect]  # apply these to the pool's bytes
    copies: list[Copy]  # submit these to the mover
    overdue: list[int]  # report each of these copies as failed, unless the mover is still busy with it
    to_host: list[ToHost]
    report: RankReport | None = None  # for the coordinator
    batch: Batch | None = None  # for the engine


class CacheManager:
    """The pool, the block tables, and the offloading to and onboarding from the host tier.

    A sequence starts with `look_up`, `open` and `load`. Whatever waits for the host tier or the mover is polled.
    """

    def __init__(self, config: RankConfig, incarnation: int) -> None:
        self.counters: Counter[str] = Counter()
        self.pool = config.pool()
        self.tables = BlockTables(config.footprint, self.pool, config.max_batch_size)
        self.host_client = HostClient(
            self.pool, config.layout.page_bytes, incarnation, self.counters, self.tables.unfilled_reservations
        )
        self.offloader = Offloader(self.tables, self.host_client)
        self._overdue: list[int] = []

    def handle(self, message: HostInput) -> None:
        self.host_client.handle(message)

    def tick(self, now_s: float) -> None:
        """Time out a silent host tier, and finish the offloads that have ended."""
        if self.host_client.busy:
            self._overdue += self.host_client.tick(now_s)
            self.offloader.poll()

    def take_actions(self, report: RankReport | None = None, batch: Batch | None = None) -> Actions:
        copies, to_host = self.host_client.take_output()
        actions = Actions(self.pool.take_effects(), copies, self._overdue, to_host, report, batch)
        self._overdue = []
        return actions

    def schedule(self, now_s: float) -> Actions:
        """Do the cache's part of `Rank.schedule`, for an owner that has neither a scheduler nor a coordinator."""
        self.tick(now_s)
        self.offloader.make_room(0, 0)
        self.offloader.take_portable()
        self.pool.take_changes()
        return self.take_actions()

    def look_up(self, request: Request, expected_tokens: int) -> Onboarding:
        """Return a search for the request's prefix. It asks the host tier if the device has less than expected."""
        return Onboarding(Prefix.of(request, self.tables.footprint), expected_tokens, self.tables, self.host_client)

    def open(self, request: Request, onboarding: Onboarding, max_tokens: int) -> Sequence:
        """Give a new or suspended request a row, and the device's pages of its hit. The search must have just ended."""
        sequence = self.tables.open(request, max_tokens)
        if onboarding.tokens:
            onboarding.find_missing()
            pages = onboarding.device_pages()
            self.tables.attach(sequence.row, pages, onboarding.tokens)
            if onboarding.tokens % self.tables.footprint.block_size:
                self.pool.unpublish(pages[:, -1])  # the sequence will write to them
        self.offloader.release_pages(request.handle)
        if not onboarding.missing_bytes:
            self._loaded(sequence, onboarding)
        return sequence

    def load(self, sequence: Sequence, onboarding: Onboarding) -> bool | None:
        """Copy the rest of the hit from the host tier. Returns whether that worked, or None until it has ended.

        While `onboarding.missing_bytes` is set, the copy waits for that much room, which the caller must make.
        """
        if onboarding.missing_bytes:
            shortfall = self.tables.fill(sequence.row, onboarding.missing, evict=self.offloader.evicts)
            if shortfall:
                return None
            onboarding.copy(self.tables.tables[:, sequence.row])
        if not onboarding.copying:
            return True
        ok = onboarding.copying.ok
        if ok:
            full_blocks = onboarding.tokens // self.tables.footprint.block_size
            self.tables.publish_prefix(sequence.row, onboarding.prefix, onboarding.missing[:, :full_blocks])
            self._loaded(sequence, onboarding)
        elif ok is not None:
            onboarding.close()
        return ok

    def _loaded(self, sequence: Sequence, onboarding: Onboarding) -> None:
        onboarding.close()
        edits.reuse_part_of_block(self.tables, sequence, evict=self.offloader.evicts)
