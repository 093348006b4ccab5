"""Copies happen beside the steps, and before a step needs them."""

import pytest

from kvtide.sim.faults import Faults
from simulated import TOKEN_BYTES, Sim, tokens


@pytest.mark.parametrize("suspended", [False, True])
def test_the_rank_decodes_on_while_host_pages_load(suspended):
    sim, prompt = Sim(512, 4096), tokens(1, 129)
    if suspended:
        handle = sim.submit(prompt, 50).request.handle
        sim.until(lambda: sim.total("generated_tokens"))
        sim.model.pause(handle)
        sim.cluster.poll_soon()
        sim.until(lambda: getattr(sim.model.entries[handle].suspension, "portable", False))
        other = sim.submit(tokens(999, 500), 1)
        sim.until(lambda: other.end)
    else:
        sim.push_to_host(prompt)
    sim.submit(tokens(2, 8), 200)
    sim.until(lambda: len(sim.rank.active.running))
    sim.cluster.world.faults = Faults(copy_slow=1)
    if suspended:
        sim.model.resume(handle)
        sim.cluster.poll_soon()
    else:
        sim.submit(prompt, 1)
    sim.until(lambda: sim.rank.active.loading)
    before = sim.total("steps")
    sim.until(lambda: not sim.rank.active.loading)
    assert sim.total("steps") - before >= 5
    assert sim.total("onboard_bytes") >= 64 * TOKEN_BYTES
    sim.calm()


def test_cold_pages_are_written_out_before_a_step_needs_their_room():
    sim, sat_out = Sim(1024, 8192), []
    for seed in range(8):
        sim.run(tokens(seed, 120))
    written, audit = sim.total("offload_bytes"), sim.cluster.on_step
    sim.submit(tokens(99, 8), 800)
    sim.until(lambda: len(sim.rank.active.running))

    def watch(rank):
        audit(rank)
        sat_out.append(bool(len(rank.core.active.running)) and rank.batch is None)

    sim.cluster.on_step = watch
    sim.calm()
    assert sim.total("offload_bytes") - written >= 700 * TOKEN_BYTES
    assert len(sat_out) >= 799 and not any(sat_out)
