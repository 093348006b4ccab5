"""The seeded simulation: a random cluster and workload, first with faults, then without until everything finishes.

It checks these guarantees, most of them after every step. A failed check starts with the guarantee's name.

- bytes: a read returns what was written for exactly that model and prefix, or it is a miss.
- accounting: in every tier, free + cached + held + in flight = total, and in the end nothing is held.
- progress: a request that can never fit is refused at once. Every other finishes, and no wait is unbounded.
- leases: none goes to an engine that is paused or silent, and a lease lasts while its engine lives.
- budget: a host tier never uses more than its budget.
- reuse: what was stored, and fits, comes back.
- moves: without faults, a drain recomputes no token of a sequence for which another node has room.
- faults: a fault costs a recompute, never a wrong answer or a hang. Only a request that breaks the engine, or that
  cannot be continued exactly, ends in an error.

Layouts are random, and ranks may differ in size. Copies are late, reordered, failed, doubled and lost. Messages are
slow, and pages on disk get damaged. Ranks, host tiers and coordinators die with messages on their way, and some
requests make the engine raise or kill their rank. Two nodes may fetch from each other and be drained (`seeded_moves`).
Half of the seeds then put requests beside endless streams, leases, a lost rank or another tenant's endless backlog
(`obstacles`), and some run conversations that outgrow the cache (`seeded_agents`).

One seed in five has engines behind a connector instead (`seeded_engines`), which pause, freeze, die, reconnect, and
change their weights and versions. One in twenty also runs two services on a store that throttles, is cut off and has
damaged objects (`seeded_store`).

`python -m kvtide.sim.seeded FIRST COUNT` runs a range of seeds, and a failure names its seed.
"""

import logging
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.outputs import Ended, Started
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import MAX_LOSSES, RANKS_DIED, ServedModel
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.pool import PagePool
from kvtide.core.policy.learned_eviction import CLASSES, LearnedEviction
from kvtide.core.protocol.epochs import BY_MODEL, PLAIN, Scope
from kvtide.core.protocol.rank import Output
from kvtide.core.protocol.request import Request, new_request, with_generated
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST, shift_range
from kvtide.engines.checking import expected_tokens
from kvtide.errors import InputError
from kvtide.sim.audit import BrokenGuaranteeError, audit_host, audit_rank, require
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.controls import Controls
from kvtide.sim.faults import BAD_TOKENS, CRASHES, NOT_FINITE, RAISES, Faults, FaultyMover, FaultyWorld
from kvtide.sim.obstacles import Obstacles
from kvtide.sim.ranks import SimRank
from kvtide.sim.scenarios import pick, random_cluster, random_cost, random_faults
from kvtide.sim.seeded_agents import Agents
from kvtide.sim.seeded_engines import EngineRun
from kvtide.sim.seeded_moves import Moves
from kvtide.sim.seeded_store import StoreRun

REQUESTS = 10
ACTS = "cancel", "pause", "kill rank", "kill host", "kill coordinator"
ENGINES_EVERY = 5  # one seed in so many has engines behind a connector, in place of hosted ranks
AGENTS_SHARE = 0.1  # of the seeds with hosted ranks
STORE_EVERY = 20  # one seed in so many also runs two services that share a store
RESEND_S = 0.05
STORM_S = 1.5  # the length of the phase with faults
STUCK_S = 60.0  # without faults, which is several times what any workload here needs


@dataclass
class Client:
    request: Request
    may_be_cut_short: bool = False
    tokens: list[int] = field(default_factory=list)
    end: Ended | None = None


class Run:
    """One cluster of hosted ranks and its clients. Each client's answer is compared with the right one."""

    def __init__(self, config: ClusterConfig, world: FaultyWorld, *, reuse: bool = True) -> None:
        self.world = world
        self.random = world.random
        self.clock = world.clock
        self.layout = config.rank.layout
        self.cluster = Cluster(config, world)
        self.cluster.on_notice = self._notice
        self.cluster.on_output = lambda rank, output: rank.up.send(partial(self._output, output))
        self.cluster.on_step = self._audit
        for index, node in enumerate(self.cluster.nodes):
            node.on_change = lambda host: audit_host(host.slots, config.host_bytes)
            node.on_peer = partial(self._maybe_kill_peer, index)
        self.cluster.on_crash = self._restart_rank
        self.controls = Controls(self.cluster, self.random)
        self.clients: dict[int, Client] = {}
        self.counters: Counter[str] = Counter()
        self.reuse = reuse
        self._paused = False

    @property
    def coordinator(self) -> Coordinator:
        return self.cluster.coordinator

    @property
    def model(self) -> ServedModel:
        return self.cluster.model

    @property
    def pools(self) -> list[PagePool]:
        host_pools = [node.host.pool for node in self.cluster.nodes]
        return host_pools + [rank.core.pool for rank in self.cluster.ranks.values()]

    def request(self, prompt: Tokens, count: int, scope: Scope) -> Request:
        handle = next(self.coordinator.handles)
        epochs = self.coordinator.epochs
        request = new_request(handle, prompt, count, epochs.root(scope), self.layout.block_size, reuse=self.reuse)
        return request._replace(label=epochs.label(scope))

    def submit(
        self,
        prompt: Tokens,
        count: int,
        keep: int | None = None,
        stops: tuple[int, ...] = (),
        scope: Scope = PLAIN,
        **options: float | str | None,
    ) -> Client | None:
        request = self.request(prompt, count, scope)._replace(stop_tokens=stops, keep=keep)
        entry = RequestState(request, self.clock.now_s, scope=scope, **options)  # type: ignore[arg-type]
        refusal = self.model.submit(entry)
        self.controls.submitted(entry)
        self.cluster.poll_soon()
        ranks = (rank for rank in self.coordinator.cluster.ranks.values() if entry.pinned_rank in (None, rank.index))
        largest = max((rank.max_tokens for rank in ranks), default=0)
        fits = request.peak_tokens(self.layout) <= largest and len(prompt) < self.layout.max_seq_len
        if refusal is None or refusal.kind == "too_large":
            require(fits == (refusal is None), "progress: a request is refused if, and only if, it can never fit")
        return None if refusal else self.clients.setdefault(request.handle, Client(request, "deadline_s" in options))

    def storm(self) -> None:
        """Run the phase with faults, in which requests, cache calls and `meddle` come at random times."""
        random = self.random
        longest = self.cluster.config.rank.max_tokens
        stems = random.integers(self.layout.vocab_size, size=(3, longest + 1), dtype=np.uint32)
        for time_s in random.random(REQUESTS) ** 3 * STORM_S:
            self.clock.at(time_s, partial(self._arrive, stems))
        for time_s in random.random(random.integers(6)) * STORM_S:
            self.clock.at(time_s, self.meddle)
        for time_s in random.random(random.integers(8)) * STORM_S:
            self.clock.at(time_s, self.controls.call)
        while self.clock.now_s < STORM_S and self.clock.advance():
            pass

    def kill_rank(self, index: int) -> None:
        if isinstance(mover := self.cluster.ranks[index].runner.mover, FaultyMover):
            mover.moving.clear()
        self.counters["lost_ranks"] += 1
        self.cluster.kill_rank(index, lambda handle: np.array(self.clients[handle].tokens, np.uint32))

    def kill_coordinator(self) -> bool:
        """Restart the coordinator, and resend the open requests. Returns whether the cache is still warm."""
        notices = self.coordinator.poll(self.clock.now_s).notices  # its messages are lost
        entries = list(self.model.entries.values())
        ended = [notice for notice in notices if isinstance(notice, Ended)]
        for notice in [*ended, *(Ended(entry, "cancelled") for entry in entries if entry.lease_ttl_s)]:
            self._notice(notice)
        warm = self.cluster.restart_coordinator()
        self.controls.coordinator_lost()
        for entry in entries:
            if not entry.lease_ttl_s:
                self._resend(entry)
        return warm

    def calm(self) -> None:
        """Stop the faults, and run until nothing is left to do."""
        self.world.faults = Faults()
        calm_s = self.clock.now_s
        while self.clock.advance():
            for handle in [entry.handle for entry in self.model.entries.values() if entry.pause]:
                self.model.resume(handle)
                self.cluster.poll_soon()
            if self.clock.now_s - calm_s > STUCK_S:
                waits = [wait.explain() for _, wait in self.model.waits()][:3]
                raise BrokenGuaranteeError(f"progress: not finished after {STUCK_S:.0f} s; waiting: {waits}")
        require(all(client.end for client in self.clients.values()), "faults: no request is lost")
        held = [pool for pool in self.pools if pool.used_bytes != pool.cached_bytes]
        require(not held, "accounting: in the end nothing is held")
        require(not self.coordinator.cache_ops.tasks, "progress: every call is answered")
        leased = [rank for rank in self.cluster.ranks.values() if rank.core.admitter.leases]
        require(not leased, "progress: every lease ends")

    def check_reuse(self) -> None:
        config = self.cluster.config.rank
        size = self.layout.block_size
        blocks = min(config.capacity_bytes // self.layout.block_bytes // 2, config.max_tokens // size - 1)
        if not self.reuse or blocks < 1 or size < 2:
            return
        prompt = self.random.integers(self.layout.vocab_size, size=blocks * size + 1, dtype=np.uint32)
        for _ in range(2):
            client = self.submit(prompt, 1)
            self.calm()
        entry = client.end.entry if client and client.end else None
        require(entry and entry.hit.tokens == blocks * size, "reuse: what was stored comes back")

    def check_fetch(self, faults: Faults) -> None:
        """Run a prompt on one node and then, under faults, on the other, which may fetch it."""
        longest = min(rank.max_tokens for rank in self.coordinator.cluster.ranks.values())
        if len(self.cluster.nodes) < 2 or longest < 3:
            return
        prompt = self.random.integers(self.layout.vocab_size, size=self.random.integers(1, longest), dtype=np.uint32)
        if not (first := self.submit(prompt, 1, pinned_rank=0)):
            return
        self.calm()
        self.coordinator.cache_ops.offload(PLAIN, first.request.keys)
        self.cluster.poll_soon()
        self.calm()
        if self.cluster.config.disk_bytes and self.world.chance(0.5):  # so that the peer must read its disk
            self.cluster.start_host(0)
            self.calm()
        self.world.faults = faults
        second = self.submit(prompt, 1, pinned_rank=1)
        end_s = self.clock.now_s + STORM_S
        while second and not second.end and self.clock.now_s < end_s and self.clock.advance():
            pass
        self.calm()

    def check_purge(self) -> None:
        self.controls.invalidate(PLAIN, BY_MODEL)
        self.calm()
        require(not any(pool.used_bytes for pool in self.pools), "accounting: what is invalidated is freed")

    def _arrive(self, stems: Tokens) -> None:
        """Submit a random request, whose prompt mostly starts like one of the rows of `stems`."""
        random = self.random
        longest = stems.shape[1] - 1
        # Mostly requests of which a few fill the pool, and some at the very limit.
        total = int(random.integers(longest // 3 + 2, longest + 2))
        total = pick(random, longest, longest + 1, 2 + total // 4, *[total] * 5) if longest > 2 else total
        count = min(total - 1, pick(random, 1, 3, 10, 36, 36))
        prompt = stems[random.integers(len(stems)), : total - count].copy()
        prompt[random.integers(2 * len(prompt)) :] = random.integers(self.layout.vocab_size)
        if (ended := [client for client in self.clients.values() if client.tokens]) and random.random() < 0.3:
            earlier = ended[random.integers(len(ended))]
            prompt = np.append(earlier.request.tokens, np.array([*earlier.tokens, 0], np.uint32))[: longest - 1]
            count = min(count, longest - len(prompt))
        if random.random() < 0.08:
            prompt[random.integers(len(prompt))] = pick(random, RAISES, RAISES, NOT_FINITE, NOT_FINITE, CRASHES)
        extras = {"priority": int(random.integers(3))}
        if random.random() < 0.1:
            extras["deadline_s"] = int(self.clock.now_s) + 1
        if random.random() < 0.1:
            extras["lease_ttl_s"] = 1
        elif leases := [entry.handle for entry in self.model.entries.values() if entry.lease_ttl_s]:
            extras["lease"] = leases[0]
            lease = self.model.entries[leases[0]].request
            prompt = lease.tokens
            count = lease.left
        # A stop token that never comes makes a cap look loose, so that more is admitted than fits.
        vocab_size = self.layout.vocab_size
        stops = pick(random, (), (vocab_size,), (vocab_size,), tuple(random.integers(vocab_size, size=2).tolist()))
        keep = self.shift_keep() if random.random() < 0.3 else None
        count += 0 if keep is None else int(random.integers(24))
        self.submit(prompt, count, keep, stops, self.controls.random_scope(), **extras)

    def shift_keep(self) -> int | None:
        """Return a random number of tokens for a context shift to keep, or None if the layout cannot shift."""
        try:
            shift_range(self.layout, keep := int(self.random.integers(8)))
        except InputError:
            return None
        return keep

    def meddle(self) -> None:
        """Cancel or pause a random request, or kill a rank, a host tier or the coordinator."""
        random = self.random
        handles = list(self.model.entries)
        act = random.choice(ACTS, p=[0.4, 0.3, 0.12, 0.08, 0.1])
        if act == "kill coordinator":
            self.counters["warm_restarts" if self.kill_coordinator() else "cold_restarts"] += 1
        elif act == "kill host":
            self.cluster.start_host(int(random.integers(len(self.cluster.nodes))))
        elif act == "kill rank" and self.cluster.ranks:
            self._restart_rank(int(random.choice(list(self.cluster.ranks))))
        elif handles and act == "cancel":
            self.clients[handle := handles[random.integers(len(handles))]].may_be_cut_short = True
            self.model.cancel(handle)
        elif handles and not self.model.entries[handle := handles[random.integers(len(handles))]].lease_ttl_s:
            self._paused = True
            self.model.pause(handle)
            self.clock.after(random.random(), partial(self._resume, handle))
        self.cluster.poll_soon()

    def _maybe_kill_peer(self, index: int) -> None:
        """Sometimes kill a host tier while another is fetching from it."""
        if self.world.faults != Faults() and self.world.chance(0.2):
            self.counters["killed_peers"] += 1
            self.clock.after(3 * self.world.io_s(), partial(self.cluster.start_host, index))

    def _restart_rank(self, index: int) -> None:
        self.kill_rank(index)
        self.clock.after(self.random.random() / 2, partial(self.cluster.start_rank, index))

    def _resend(self, lost: RequestState) -> None:
        client = self.clients[lost.handle]
        first = client.request
        request = self.request(first.tokens, first.left, lost.scope)
        request = request._replace(stop_tokens=first.stop_tokens, keep=first.keep)
        request = with_generated(request, np.array(client.tokens, np.uint32), self.layout)
        entry = RequestState(request, self.clock.now_s, lost.priority, lost.deadline_s, scope=lost.scope)
        if request.stopped or not request.left:
            self._notice(Ended(lost, "length"))
        elif (refusal := self.model.submit(entry)) and refusal.kind == "kv_lost":
            self._notice(Ended(lost, "failed", refusal.message))
        elif refusal:
            self.clock.after(RESEND_S, partial(self._resend, lost))
        else:
            self.clients[entry.handle] = self.clients.pop(lost.handle)
            self.controls.submitted(entry)
            self.cluster.poll_soon()

    def _resume(self, handle: int) -> None:
        if handle in self.model.entries:
            self.model.resume(handle)
            self.cluster.poll_soon()

    def _output(self, output: Output) -> None:
        for handle, token in zip(output.handles.repeat(output.counts).tolist(), output.tokens.tolist(), strict=True):
            if handle in self.model.entries:
                self.clients[handle].tokens.append(token)

    def _notice(self, notice: Started | Ended) -> None:
        entry = notice.entry
        client = self.clients[notice.entry.handle]
        if isinstance(notice, Started):
            self.controls.started(entry)
        if entry.lease_ttl_s:
            client.end = Ended(entry, "cancelled")
        elif isinstance(notice, Ended):
            require(client.end is None, "faults: a request ends once")
            client.end = notice
            whole = notice.reason in ("length", "stop")
            require(whole or client.may_be_cut_short or self._had_to_fail(client, notice), "faults: no request is lost")
            left = min(client.request.left, len(client.tokens) + 1) if whole else len(client.tokens)
            request = client.request._replace(left=left)
            require(client.tokens == self.expected(request), "faults: the answer is right")
            require(not client.tokens or request.tokens.max() not in BAD_TOKENS, "faults: a bad step yields no token")

    def _had_to_fail(self, client: Client, ended: Ended) -> bool:
        if ended.cause == SHIFTED_KV_LOST:
            self.counters["shifted_kv_lost"] += 1
            return len(client.request.tokens) + len(client.tokens) >= self.layout.max_seq_len
        if ended.cause == RANKS_DIED:
            self.counters["killed_ranks"] += 1
            return bool(client.request.tokens.max() == CRASHES) and self.counters["lost_ranks"] >= MAX_LOSSES
        return client.request.tokens.max() in (RAISES, NOT_FINITE)

    def expected(self, request: Request) -> list[int]:
        context = request.tokens
        tokens = list[int]()
        longest = self.layout.max_seq_len
        while len(tokens) < request.left:
            if len(context) == longest:
                context = np.delete(context, slice(*shift_range(self.layout, request.keep or 0)))
            count = min(request.left - len(tokens), longest - len(context))
            more = expected_tokens(context, count, self.layout.vocab_size)
            context = np.append(context, np.array(more, np.uint32))
            tokens = tokens + more
        return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in request.stop_tokens), None)]

    def _audit(self, rank: SimRank) -> None:
        audit_rank(rank.core)
        if rank.core.config.policy == "guaranteed_no_evict" and not (self._paused or self.counters["drains"]):
            require(not rank.core.counters["suspensions"], "progress: guaranteed_no_evict suspends nothing")


def run_seed(seed: int) -> Counter[str]:
    """Return the counters of one run. Raises, with the seed in a note, if a guarantee is broken."""
    try:
        with_store = StoreRun(seed, Run).run() if seed % STORE_EVERY == STORE_EVERY // 2 else Counter()
        return with_store + (EngineRun(seed).run() if seed % ENGINES_EVERY == ENGINES_EVERY - 1 else _run_hosted(seed))
    except Exception as error:
        error.add_note(f"Run it again with: python -m {__spec__.name} {seed} 1")
        raise


def _run_hosted(seed: int) -> Counter[str]:
    random = np.random.default_rng([seed, 1])
    config = random_cluster(random)
    cost = random_cost(random)
    faults = random_faults(random)
    run = Run(config, FaultyWorld(cost, seed, faults), reuse=random.random() < 0.8)
    if isinstance(run.model.eviction, LearnedEviction):  # a run is too short to learn in; any bonus must be safe
        run.model.eviction.bonus = random.integers(-8, 8, (2, CLASSES)).tolist()
    run.storm()
    run.calm()
    run.check_reuse()
    run.check_fetch(faults)
    if random.random() < 0.5:
        Obstacles(run).check()
    if run.reuse and random.random() < AGENTS_SHARE:
        Agents(run, faults).check()
    Moves(run, faults).check()
    run.check_purge()
    counted = [run.counters, run.coordinator.counters, *(node.host.state().counters for node in run.cluster.nodes)]
    counted += [rank.core.counters for rank in run.cluster.ranks.values()]
    return sum((Counter(counters) for counters in counted), Counter[str]())


if __name__ == "__main__":
    logging.disable()  # the errors that it logs are made on purpose
    first, count = map(int, sys.argv[1:])
    print(dict(sum(map(run_seed, range(first, first + count)), Counter[str]())))
