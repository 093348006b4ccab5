"""However a request ends, nothing stays held, and nothing half written is ever found."""

import numpy as np
import pytest

from kvtide.core.pages.keys import chain
from kvtide.core.pages.pool import ABSENT
from kvtide.core.rank.host_client import HOST_TIMEOUT_S
from kvtide.sim.faults import Faults
from simulated import BLOCK, Sim, tokens

REPORTS = {
    "early": Faults(),
    "late": Faults(copy_slow=1),
    "doubled": Faults(report_doubled=1),
    "lost": Faults(report_lost=1),
    "failed": Faults(copy_fails=0.5),
}


@pytest.mark.parametrize("report", REPORTS)
def test_cancelling_at_any_point_of_a_life_frees_everything(report):
    """The life: queued, offered, looked up, loaded, running, suspended, offloaded, resumed."""

    def state_of(sim, client):
        entry, rank = sim.entry(client), sim.rank
        loading = ["copying" if onboarding.copying else "allocating" for onboarding in rank.active.loading.values()]
        offloads = [suspended.offloads > 0 for suspended in rank.cache.offloader.suspended.values()]
        return (
            entry.state,
            entry.timing.suspensions,
            len(rank.admitter.pending),
            *loading,
            *offloads,
            rank.cache.host_client.busy,
        )

    def live_until(changes):
        sim, prompt = Sim(64, 1024), tokens(1, 17)
        sim.push_to_host(prompt)
        sim.submit(tokens(2, 8), 40)
        sim.until(lambda: len(sim.rank.active.running) and not sim.rank.cache.host_client.busy)
        sim.world.faults = REPORTS[report]
        client = sim.submit(prompt, 30)
        seen = [state_of(sim, client)]
        while len(seen) <= changes and not client.end:
            sim.clock.advance()
            if (state := state_of(sim, client)) != seen[-1]:
                seen.append(state)
        sim.cancel(client)
        sim.calm()  # requires every tier to return to nothing held
        assert not any(client.ops or client.suspended for client in sim.cluster.host.slots.clients.values())
        return seen

    life = live_until(1000)
    assert any("copying" in state for state in life)
    assert report != "early" or any(state[1] for state in life)
    for changes in range(min(len(life), 16)):
        live_until(changes)


def test_a_look_up_for_a_request_that_is_declined_holds_nothing():
    sim, prompt = Sim(128, 1024), tokens(1, 65)
    sim.push_to_host(prompt)
    lease = sim.submit(tokens(2, 1), 127, lease_ttl_s=20)
    waiting = sim.submit(prompt, 1)
    sim.until(lambda: sim.clock.now_s > 5)
    assert lease.end and sim.entry(waiting).state == "waiting"
    assert sim.cluster.host.pool.usage()[2:4] == (0, 0)
    sim.calm()


def test_slots_that_a_stalled_rank_reads_are_not_reused_when_its_request_has_long_gone():
    sim, prompt = Sim(64, 128, ranks=2), tokens(1, 33)
    sim.push_to_host(prompt)
    mover = sim.cluster.ranks[0].runner.mover
    stalled, submit = [], mover.submit
    mover.submit = lambda copy: (
        (stalled.append(copy), mover.moving.update({copy.id: copy})) if copy.direction == "onboard" else submit(copy)
    )
    reader = sim.submit(prompt, 1, deadline_s=int(sim.clock.now_s) + 2)
    sim.until(lambda: reader.end)
    (offsets,) = (part.offsets for part in stalled[0].parts)
    before = sim.cluster.nodes[0].arena[offsets[:, None] + np.arange(64)]

    end_s, seed = sim.clock.now_s + 2 * HOST_TIMEOUT_S, 10
    while sim.clock.now_s < end_s:
        churn, seed = sim.submit(tokens(seed, 17), 14), seed + 1
        sim.until(lambda churn=churn: churn.end)
    assert sim.cluster.host.counters["stored_bytes"] > 2 * sim.cluster.host.pool.total_bytes
    assert (sim.cluster.nodes[0].arena[offsets[:, None] + np.arange(64)] == before).all()
    submit(stalled[0])
    sim.calm()


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("total", [2 * BLOCK, 2 * BLOCK + 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_block_has_no_key_until_its_last_token_has_been_run(drafts, total, seed):
    sim, prompt = Sim(64, draft_tokens=drafts, seed=seed), tokens(seed, 3)
    client = sim.submit(prompt, total - 3)
    sim.calm()
    everything = np.append(prompt, client.tokens).astype(np.uint32)
    found = sim.rank.pool.find(chain(client.request.root, everything, BLOCK)) != ABSENT
    assert found.tolist() == [True, total > 2 * BLOCK]
    assert sim.run(np.append(everything, everything[:3]), 4).hit.device_tokens == (total - 1) // BLOCK * BLOCK


def test_a_silent_host_tier_costs_a_recompute_and_not_a_hang():
    sim = Sim(128, 4096)
    sim.cluster.ranks[0].host.from_host.open = False
    clients = [sim.submit(tokens(seed, 8), 100) for seed in range(3)]
    sim.until(lambda: all(client.end for client in clients))
    assert sim.total("host_timeouts") and sim.total("recomputed_tokens")
