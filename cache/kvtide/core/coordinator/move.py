"""Moving one sequence to a rank of another node, with its KV.

    source rank --SendPages--> its host tier --Stage--> the target's host tier --ReceivePages--> target rank

The pages go in pieces, so neither host tier needs room for all of them. The sequence arrives as a suspended one, and
resumes from the queue like any other. Until then it is the source's, and a move that fails leaves it there.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.outputs import CacheTask
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.protocol.host import Stage
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import Cancel, CopyOut, Outcome, Pause, ReceivePages, SendPages

if TYPE_CHECKING:
    from kvtide.core.coordinator.config import Shared
    from kvtide.core.coordinator.served_model import ServedModel

MOVES = "*moves"  # in whose name the operations are sent, so that they count against no tenant
ANSWER_S = 10.0  # for each step of a move
STUCK_S = 3.0  # for how long a move tries again while no page arrives
RETRY_S = 0.02
PIECES = 8  # a piece takes at most this part of either host tier
MAX_PIECE_BYTES = 1 << 30
TRIES = 3  # at pages that the source's host tier is not known to have, after which they count as lost


class MoveFailedError(Exception):
    pass


def piece_bytes(source: RankView, target: RankView) -> int:
    return min(MAX_PIECE_BYTES, source.node.state.host.total // PIECES, target.node.state.host.total // PIECES)


@dataclass(eq=False)
class Move:
    """With `to_device`, each piece goes on to the target's device. Otherwise the target's host tier holds them all."""

    entry: RequestState
    source: RankView
    target: RankView
    size_bytes: int
    to_device: bool
    _model: "ServedModel"
    _shared: "Shared"

    def __post_init__(self) -> None:
        self._steps = self._run()
        self._now_s = 0.0

    @property
    def device_bytes(self) -> int:
        """The room that it needs in the target's pool."""
        return self.size_bytes if self.to_device or not self.entry.pause else 0

    def advance(self, now_s: float) -> bool:
        """Do what can be done now. Returns whether the move goes on."""
        entry, ranks, outbox = self.entry, self._shared.cluster.ranks, self._shared.outbox
        self._now_s = now_s
        has_ended = self._model.entries.get(entry.handle) is not entry
        has_target = ranks.get(self.target.index) is self.target
        has_source = ranks.get(self.source.index) is self.source
        try:
            if has_ended or not (has_target and has_source and self.source.index in (entry.rank, entry.suspended_on)):
                raise MoveFailedError
            next(self._steps)
            return True
        except StopIteration:
            self._shared.counters["moves"] += 1
            outbox.send(self.source.index, Cancel(entry.handle))
            entry.moved(self.target.index, portable=not self.to_device)
        except MoveFailedError:
            if has_target:
                outbox.send(self.target.index, Cancel(entry.handle))
            if not has_ended:
                self._shared.counters["failed_moves"] += 1
                entry.scheduling.failed_moves += 1
        entry.scheduling.moving = False
        return False

    def _run(self) -> Generator[None, None, None]:
        entry = self.entry
        if entry.state == "running" and entry.request.keys and not (self.to_device or entry.stale):
            yield from self._copy_prompt()
        entry.scheduling.moving = True
        yield from self._until(lambda: entry.state != "offered")
        self._shared.outbox.send(self.source.index, Pause(entry.handle))
        yield from self._until(lambda: entry.state != "running")
        self._model.stalls.forget(entry)
        if entry.request.computed and entry.suspension and not entry.suspension.kv_dropped:
            yield from self._copy_pages(self._live_keys(Prefix.of(entry.request, self._model.footprint)))

    def _copy_prompt(self) -> Generator[None, None, None]:
        """Copy the blocks whose keys are known while the sequence still runs, so that it pauses only for the rest."""
        keys = self.entry.request.keys
        yield from self._ask(self.source.index, CopyOut(0, keys))
        pages = self._live_keys(Prefix.whole(keys, self._model.footprint))
        count = max(1, piece_bytes(self.source, self.target) // max(self._model.footprint.page_bytes))
        for start in range(0, len(pages), count):
            if self.entry.state == "running":
                yield from self._stage(pages[start : start + count])

    def _copy_pages(self, keys: list[Key]) -> Generator[None, None, None]:
        """Copy these pages in pieces. A try that brings nothing halves the pieces, since a tier may lack the room."""
        entry, directory = self.entry, self._shared.cluster.directory
        most_bytes = piece_bytes(self.source, self.target)
        progress_s, failures = self._now_s, 0
        while keys:
            send = SendPages(0, entry.handle, keys, most_bytes)
            done = set[Key]()
            if piece := list((yield from self._ask(self.source.index, send)).keys):
                yield from self._stage(piece, private=True)
                request = entry.request._replace(label=DEAD) if entry.stale else entry.request
                receive = ReceivePages(0, request, entry.ticket, piece, self.to_device)
                done.update((yield from self._ask(self.target.index, receive)).keys)
            if not done and failures >= TRIES:  # the source has dropped these for lack of room, or lost its host tier
                done = {key for key in keys if piece and not self._source_has(directory.tiers_of(key))}
            if done:
                keys = [key for key in keys if key not in done]
                progress_s, failures = self._now_s, 0
            elif self._now_s - progress_s >= STUCK_S and failures >= TRIES:
                raise MoveFailedError
            else:
                failures += 1
                most_bytes //= 2
                yield from self._sleep(RETRY_S * failures)

    def _source_has(self, tiers: int) -> bool:
        return bool(tiers & (self.source.tier | self.source.node.host_tier))

    def _live_keys(self, prefix: Prefix) -> list[Key]:
        return prefix.select(self._model.footprint.live(prefix.tokens))

    def _stage(self, keys: list[Key], *, private: bool = False) -> Generator[None, None, Outcome]:
        label = self._shared.epochs.label(self.entry.scope)  # the request's own may be DEAD, which no tier would keep
        return self._ask(self.target.node.name, Stage(0, keys, label, self.source.node.address, private=private))

    def _ask(
        self, target: int | str, message: CopyOut | SendPages | ReceivePages | Stage
    ) -> Generator[None, None, Outcome]:
        """Send an operation, and return its outcome. That is an empty one if the process is lost or too busy."""
        task: CacheTask = self._shared.cache_ops.ask(MOVES, message, target)
        yield from self._until(lambda: not task.waiting)
        return task.outcomes.get(target, Outcome(0))

    def _sleep(self, delay_s: float) -> Generator[None, None, None]:
        end_s = self._now_s + delay_s
        while self._now_s < end_s:
            yield

    def _until(self, condition: Callable[[], bool]) -> Generator[None, None, None]:
        limit_s = self._now_s + ANSWER_S
        while not condition():
            if self._now_s >= limit_s:
                raise MoveFailedError
            yield
