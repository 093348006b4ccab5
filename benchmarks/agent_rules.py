"""Other systems' rules for agents, put in place of kvtide's `--order`, so that only the rule differs.

Each takes a simulated cluster that was made with arrival order. They are baselines, and no part of the product.
"""

from dataclasses import dataclass

from kvtide.core.coordinator.order.arrival import ArrivalOrder
from kvtide.core.protocol.prefix import Prefix


class LongestPrefixFirst(ArrivalOrder):
    """SGLang's `lpm`: the waiting request with the most cached tokens goes next. Here the host tier counts too."""

    def __init__(self, cluster):
        self._model, self._directory = cluster.model, cluster.coordinator.cluster.directory
        self._state = None

    def arrived(self, entry, lease):
        self._model.queue.defer(entry)

    def poll(self, now_s):
        """Choose again for each rank whenever something has ended or arrived."""
        model, queue = self._model, self._model.queue
        state = (
            len(model.entries),
            sum(entry.started for entry in model.entries.values()),
            max(model.entries, default=0),
        )
        if state == self._state:
            return
        self._state = state
        waiting = [entry for _, entry in queue if not entry.started]
        offered = sum(rank.new_offers for rank in model.ranks.all.values())
        chosen = sorted(waiting, key=self._cached_tokens, reverse=True)[: max(0, len(model.ranks) - offered)]
        for entry in waiting:
            if entry in chosen and entry.scheduling.deferred:
                queue.release(entry)
            elif entry not in chosen and not entry.scheduling.deferred:
                queue.defer(entry)
                model.stalls.forget(entry)

    def _cached_tokens(self, entry):
        footprint = self._model.footprint
        return self._directory.match(Prefix.of(entry.request, footprint), footprint).tokens(-1)


@dataclass(eq=False)
class Program:
    tokens: int = 0
    entry: object = None  # its open request
    is_new: bool = True
    paused: bool = True


class ThunderAgent(ArrivalOrder):
    """The rule of arXiv 2602.13692. It is given each request's session, and told when a session ends.

    Programs that are running a tool are paused, the shortest first, while all programs together exceed the capacity.
    A paused or new program's request waits until it fits: the paused ones first, and the shortest first.

    ThunderAgent counts each engine's pool alone, and looks every few seconds. Here it has all tiers of all ranks as one
    capacity, kvtide's placement, and no delay. `fill` leaves it room for growth and for copies.
    """

    def __init__(self, cluster, fill=1.0):
        self._model = cluster.model
        config = cluster.config
        self._capacity = fill * config.rank.layout.tokens_in(
            config.ranks * config.rank.capacity_bytes + config.host_bytes
        )
        self._programs = {}

    def arrived(self, entry, lease):
        program = self._programs.setdefault(entry.session, Program())
        program.entry, program.tokens = entry, len(entry.request.tokens)
        if program.paused:
            self._model.queue.defer(entry)

    def ended(self, entry):
        program = self._programs[entry.session]
        program.entry, program.is_new = None, False
        program.tokens += entry.generated
        if entry.ends_session:
            del self._programs[entry.session]

    def poll(self, now_s):
        programs = self._programs.values()
        used = sum(program.tokens for program in programs if not program.paused)
        for program in sorted((p for p in programs if not (p.paused or p.entry)), key=lambda p: p.tokens):
            if used <= self._capacity:
                break
            program.paused = True
            used -= program.tokens
        waiting = (program for program in programs if program.paused and program.entry)
        for program in sorted(waiting, key=lambda p: (p.is_new, p.tokens)):
            if used + program.tokens <= self._capacity or not used:
                program.paused = False
                used += program.tokens
                self._model.queue.release(program.entry)
