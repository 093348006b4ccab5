"""What a rank does to its cache on request: Prefetch, Offload and Purge. None of it holds up a sequence."""

from collections import Counter, deque
from collections.abc import Generator

import numpy as np

from kvtide.core.arrays import NO_INTS, Flags, Ints
from kvtide.core.config import RankConfig
from kvtide.core.eviction import DEPTH_BITS, Stay
from kvtide.core.intake import Intake
from kvtide.core.labels import DEAD
from kvtide.core.ledger import ABSENT, Shortfall
from kvtide.core.messages import Declined, Errand, Event, Offload, Outcome, Prefetch, Purge, Wait
from kvtide.core.offload import Offloader
from kvtide.core.prefix import Prefix
from kvtide.core.roster import Roster
from kvtide.core.sequences import Sequences
from kvtide.core.transfers import Ask, Transfers

Work = Generator[None, None, Outcome]  # it yields whenever it waits for the host tier or the mover


class Errands:
    """One at a time, in order. While one waits it holds only pages that are being copied."""

    def __init__(
        self,
        config: RankConfig,
        sequences: Sequences,
        roster: Roster,
        offloader: Offloader,
        intake: Intake,
        transfers: Transfers,
        events: list[Event],
    ) -> None:
        self.open: deque[tuple[Errand, Work]] = deque()
        self._config, self._sequences, self._roster, self._offloader = config, sequences, roster, offloader
        self._intake, self._transfers, self._events = intake, transfers, events
        self._ledger, self._footprint = sequences.ledger, config.footprint

    def add(self, errand: Errand) -> None:
        match errand:
            case Prefetch():
                work = self._prefetch(errand)
            case Offload():
                work = self._offload(errand)
            case Purge():  # at once, since the offers that follow it are of the new epoch
                work = self._purged(errand, self._purge(errand), self._transfers.purge(errand))
        self.open.append((errand, work))

    def run(self) -> None:
        while self.open:
            try:
                next(self.open[0][1])
                return
            except StopIteration as end:
                self._events.append(end.value)
                self.open.popleft()

    def _purge(self, purge: Purge) -> int:
        for request in [candidate.offer.request for candidate in self._intake.pending]:
            if purge.covers(request.label):
                self._intake.withdraw(request.handle)
                self._events.append(Declined(request.handle, Wait("paused")))  # which is offered again at once
        for row, sequence in self._sequences.by_row.items():
            if purge.covers(sequence.request.label):
                self._sequences.labels[row] = DEAD
        return self._ledger.purge(purge.mask, purge.bits)

    def _purged(self, purge: Purge, device_bytes: int, ask: Ask) -> Work:
        while ask.answer is None:
            yield
        self._transfers.drop(ask)
        return Outcome(purge.handle, device_bytes, int(ask.answer.sizes.sum()))

    def _offload(self, offload: Offload) -> Work:
        ledger, results = self._ledger, list[bool]()

        def then(ok: bool) -> None:
            results.append(ok)
            if not ok:
                ledger.hold(pages)  # or a move would evict them as it ends

        pages = self._offloader.write_out(offload.keys, "copy" if offload.copy else "move", then)
        if not (size_bytes := ledger.bytes_of(pages)):
            return Outcome(offload.handle)
        while not results:
            yield
        if not results[0]:
            ledger.release(pages)
        return Outcome(offload.handle, size_bytes * results[0])

    def _prefetch(self, prefetch: Prefetch) -> Work:
        ledger, prefix, moved_bytes = self._ledger, Prefix.whole(prefetch.keys, self._footprint), 0
        asked = prefix.find(ledger) == ABSENT
        if self._transfers.grant_bytes and asked.any():
            ask = self._transfers.look_up(prefix.select(asked))
            while ask.answer is None:
                yield
            offsets = np.full(asked.shape, -1)  # [groups, blocks] of the slots that the host tier has
            blocks, groups = (axis[ask.answer.indices] for axis in np.nonzero(asked.T))
            offsets[groups, blocks] = ask.answer.offsets
            yield from self._make_room(prefix, offsets >= 0)
            if not any(isinstance(later, Purge) and later.covers(prefetch.label) for later, _ in self.open):
                moved_bytes = yield from self._load(prefix, ask, offsets, prefetch.label)
            self._transfers.drop(ask)
        pages = self._hold(prefix)
        ledger.release(pages[pages != ABSENT])
        return Outcome(prefetch.handle, moved_bytes, tokens=prefix.longest_hit(pages != ABSENT, self._footprint))

    def _make_room(self, prefix: Prefix, on_host: Flags) -> Generator[None, None, None]:
        """Write out as many of the coldest pages as the prefix needs the room of."""
        ledger, ended = self._ledger, list[bool]()
        pages = self._hold(prefix)
        needed = int(self._holes(prefix, pages != ABSENT, on_host).sum(axis=1) @ self._footprint.sizes)
        short = min(needed - self._room_bytes(ledger.bytes_of(pages.ravel())), self._transfers.grant_bytes)
        cold = ledger.hold_coldest(short) if needed else NO_INTS
        ledger.release(pages[pages != ABSENT])
        if len(cold):
            self._transfers.offload(cold, None, ended.append)
            ledger.release(cold)
            while not ended:
                yield

    def _load(self, prefix: Prefix, ask: Ask, offsets: Ints, label: int) -> Generator[None, None, int]:
        """Onboard as long a prefix as there is room for. Returns the bytes that arrived."""
        ledger, sizes, results = self._ledger, self._footprint.sizes, list[bool]()
        on_device, on_host = prefix.find(ledger) != ABSENT, offsets >= 0
        holes = self._holes(prefix, on_device, on_host)
        fitting = (sizes @ holes).cumsum() <= self._room_bytes()
        groups, blocks = np.nonzero(self._holes(prefix, on_device, holes & fitting))
        claimed, pages = ledger.claim(Counter(sizes[groups].tolist()), evict=False), np.zeros_like(groups)
        if isinstance(claimed, Shortfall) or not claimed:
            return 0
        for size, some in claimed.items():
            pages[sizes[groups] == size] = some
        ledger.label(pages, label)
        self._sequences.sharing.cover_ids()
        keys = [prefix.keys[group][block] for group, block in zip(groups.tolist(), blocks.tolist(), strict=True)]

        def then(ok: bool) -> None:
            results.append(ok)
            if ok:
                ledger.publish(keys, pages)

        self._transfers.onboard(ask, groups, pages, offsets[groups, blocks], then)
        ledger.release(pages)
        while not results:
            yield
        return int(sizes[groups].sum()) * results[0]

    def _holes(self, prefix: Prefix, on_device: Flags, on_host: Flags) -> Flags:
        """[groups, blocks] the pages that the longest hit would take from the host tier."""
        live = self._footprint.live(prefix.longest_hit(on_device | on_host, self._footprint))
        holes: Flags = np.pad(live, ((0, 0), (0, on_host.shape[1] - live.shape[1]))) & ~on_device
        return holes

    def _hold(self, prefix: Prefix) -> Ints:
        """[groups, blocks] Hold the prefix's pages on the device, and keep them as long as any that it has."""
        pages = prefix.find(self._ledger)
        self._ledger.hold(pages[pages != ABSENT])
        latest = max(self._sequences.clock + 1, self._ledger.latest >> DEPTH_BITS)
        self._ledger.keep(pages, Stay().until(latest, 0, pages.shape[1], 0))
        return pages

    def _room_bytes(self, own_bytes: int = 0) -> int:
        """Free, and owed to no sequence or lease. The errand itself is holding up to `own_bytes`."""
        parked = np.concatenate([NO_INTS, *(one.pages[one.resident] for one in self._offloader.parked.values())])
        promised = self._roster.demand_bytes(self._config.headroom_tokens) + sum(self._intake.leases.values())
        filled = self._ledger.usage().held - own_bytes - self._ledger.bytes_of(parked)
        return self._ledger.free_bytes - max(0, promised - max(0, filled))
