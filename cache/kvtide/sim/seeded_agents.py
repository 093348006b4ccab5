"""For the seeded simulation: conversations that outgrow the cache, so that requests are deferred under faults."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.epochs import Scope
from kvtide.sim.audit import require
from kvtide.sim.faults import Faults
from kvtide.sim.scenarios import pick

if TYPE_CHECKING:
    from kvtide.sim.seeded import Client, Run

AGENTS = 12
TURNS = 4
STEP_S = 0.25  # long, so that a queue backs up in few steps
FAULTS_S = 15.0
BOUND_S = 600.0


class Agents:
    """Agents that each send a turn when their last has ended. `Run` checks the answers, and that none is lost."""

    def __init__(self, run: "Run", faults: Faults) -> None:
        self._run = run
        self._faults = faults
        self._random = run.random
        self._longest = min(rank.max_tokens for rank in run.coordinator.cluster.ranks.values()) - 1
        self._left = AGENTS

    def check(self) -> None:
        run = self._run
        random = self._random
        cost = self._run.world.cost
        began_s = self._run.clock.now_s
        if self._longest < 4 * TURNS:
            return
        run.world.cost = replace(cost, step_s=STEP_S)
        run.world.faults = self._faults
        run.clock.after(FAULTS_S, lambda: setattr(run.world, "faults", Faults()))
        for delay_s in random.random(random.integers(6)) * FAULTS_S:
            run.clock.after(delay_s, pick(random, run.meddle, run.controls.call))
        for agent in range(AGENTS):
            prompt = random.integers(run.layout.vocab_size, size=self._longest, dtype=np.uint32)
            self._send(prompt, run.controls.random_scope(), pick(random, "", "", str(agent)), 0)
        while self._left:
            require(run.clock.advance() and run.clock.now_s < began_s + BOUND_S, "progress: every conversation ends")
        run.calm()
        run.world.cost = cost

    def _send(self, prompt: Tokens, scope: Scope, session: str, turn: int) -> None:
        run = self._run
        random = self._random
        options: dict[str, float | str] = {"session": session, "priority": pick(random, 0, 0, 0, 1)}
        options["ends_session"] = bool(session) and turn == TURNS - 1
        if random.random() < 0.1:
            options["deadline_s"] = run.clock.now_s + 5
        elif random.random() < 0.1:
            options["lease_ttl_s"] = 1
        length = self._longest * (TURNS + turn) // (2 * TURNS)
        client = run.submit(prompt[:length], pick(random, 1, 2), None, (), scope, **options)
        self._await(client, partial(self._send, prompt, scope, session, turn + 1) if turn + 1 < TURNS else None)

    def _await(self, client: "Client | None", next_turn: "partial[None] | None") -> None:
        if client and not client.end:
            self._run.clock.after(STEP_S, partial(self._await, client, next_turn))
        elif next_turn:
            self._run.clock.after(self._random.random() / 2, next_turn)
        else:
            self._left -= 1
