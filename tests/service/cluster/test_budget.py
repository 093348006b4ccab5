"""Changing the host budget while the service runs. The kernel is the judge of what the arena takes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from kvtide.core.pages.slabs import arena_geometry
from kvtide.memory.budget import GIB, MIB, NodeMemory
from kvtide_service.coordinator.cluster.budget import MAX_SLABS, NodeBudget
from serving import TOKEN_BYTES, answer, prompt, until

PROMPT = 4000


@pytest.fixture
def kv(secured):
    yield secured.client
    secured.client.set_budget(4 * MIB)
    until(lambda: node(secured.client).host.total == 4 * MIB)


def node(kv):
    return kv.status().nodes[0]


def arena_bytes(kv):
    for fd in Path(f"/proc/{node(kv).pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "kvtide-arena" in str(fd.readlink()):
                return fd.stat().st_blocks * 512
    raise AssertionError("the host tier has no arena")


def fill(kv, size_bytes, first_seed):
    """Returns the seeds of the prompts, oldest first."""
    seeds = range(first_seed, first_seed + size_bytes // (PROMPT * TOKEN_BYTES) + 4)
    for seed in seeds:
        kv.generate(prompt(seed, PROMPT), 1)
    return seeds


def test_the_tier_grows_past_its_first_budget_and_gives_memory_back_keeping_the_warmest(secured, kv):
    kv.set_budget(6 * MIB)
    seeds = fill(kv, 6 * MIB, 1000)
    assert arena_bytes(kv) == 6 * MIB

    secured.wait_idle()
    assert kv.set_budget(2 * MIB).nodes[0].host_budget.bound_by == "host_size"
    until(lambda: node(kv).committed_bytes == 2 * MIB)
    assert arena_bytes(kv) == 2 * MIB
    until(lambda: [rank.grant_bytes for rank in secured.wait_idle().ranks] == [MIB, MIB])
    assert kv.lookup(prompt(seeds[0], PROMPT))[0].cached.total == 0
    result = kv.generate(recent := prompt(seeds[-6], PROMPT), 5)
    assert result.cached.host > 0.9 * PROMPT and result.tokens == answer(recent, 5)


def test_a_budget_that_comes_and_goes_under_load_costs_no_wrong_token(kv):
    prompts = [prompt(seed, 900) for seed in range(2000, 2008)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        results = [threads.submit(kv.generate, tokens, 300) for tokens in prompts]
        while not all(result.done() for result in results):
            kv.set_budget(MIB)
            until(lambda: node(kv).host.held or all(result.done() for result in results))
            kv.set_budget(0)
            until(lambda: arena_bytes(kv) == 0)
    assert [result.result().tokens for result in results] == [answer(tokens, 300) for tokens in prompts]
    assert sum(result.result().suspensions for result in results)


def test_nothing_is_released_while_a_hung_rank_may_have_it_pinned(secured, kv):
    fill(kv, MIB, 3000)
    rank = psutil.Process(secured.wait_idle().ranks[0].pid)

    def hang_between_copies():
        """Slots that a hung rank is writing stay held, and would stop the tier from shrinking at all."""
        rank.suspend()
        time.sleep(0.3)
        if copying := node(kv).host.in_flight:
            rank.resume()
        return not copying

    try:
        until(hang_between_copies)
        before = until(lambda: (size := node(kv).committed_bytes) == arena_bytes(kv) and size)
        kv.set_budget(0)
        until(lambda: node(kv).host.total == 0)
        with pytest.raises(AssertionError, match="still false"):
            until(lambda: arena_bytes(kv) < before, 0.5)
        assert "once every rank has stopped using them" in node(kv).host_budget.explanation
    finally:
        rank.resume()
    until(lambda: arena_bytes(kv) == 0)


def test_the_budget_outlives_its_host_tier(kv):
    first = kv.set_budget(MIB).nodes[0]
    psutil.Process(first.pid).kill()
    until(lambda: node(kv).incarnation > first.incarnation and all(r.grant_bytes for r in kv.status().ranks), 100)
    until(lambda: node(kv).host.total == MIB)


def test_the_command_says_what_holds_a_budget_down(kv, command):
    (line,) = command("budget", "1PiB").stdout.splitlines()
    assert "bound by" in line and "bound by host_size" not in line
    assert 4 * MIB < node(kv).host_budget.bytes < psutil.virtual_memory().total


@pytest.mark.parametrize(("first", "bound_by"), [(0, "ray_threshold"), (8 * GIB, "ray_threshold"), (MIB, "arena")])
def test_a_budget_can_rise_to_the_nodes_safety_terms_unless_its_slabs_are_too_many(first, bound_by):
    budget = NodeBudget(NodeMemory(512 * GIB, 400 * GIB), 4, first, lambda size: arena_geometry([4096], size))
    assert budget.slabs * budget.arena.slab_bytes == first
    budget.set(1 << 50)
    assert budget.budget.bound_by == bound_by
    assert budget.slabs == budget.arena.slabs == budget.budget.bytes // budget.arena.slab_bytes <= MAX_SLABS
