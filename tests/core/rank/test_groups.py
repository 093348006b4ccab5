"""Groups of different sizes and windows in one pool, and in one host tier."""

import numpy as np
import pytest

from kvtide.core.config import RankConfig
from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.footprint import in_view, visible
from kvtide.core.pages.pool import Shortfall
from kvtide.core.pages.slabs import arena_geometry
from kvtide.core.protocol.host import PrepareStore
from kvtide.core.protocol.request import new_request
from kvtide.core.protocol.shifts import shift_range
from kvtide.core.rank.block_tables import BlockTables
from kvtide.layout.groups import Group, Layout, State
from kvtide.layout.resolve import load_config, resolve_layout
from model_configs import EXPECTED, OURS, model_folder
from simulated import BLOCK, POLICIES, Sim

GIB = 1 << 30
GEMMA_3_27B = Group("full", tuple(range(10)), 16, 128), Group("window", tuple(range(10, 62)), 16, 128, window=1024)
NEMOTRON_H_56B = (
    Group("full", tuple(range(10)), 8, 128),
    Group("state", tuple(range(10, 64)), 0, 0, state=State(4194304, 61440, "fp32", "bf16")),
)


def grown(config, tokens, chunk):
    """The bytes held once a sequence has grown to this length, or the shortfall that stopped it."""
    sequences = BlockTables(config.footprint, config.pool(), 1)
    request = new_request(1, np.arange(tokens, dtype=np.uint32), 1, bytes(32), config.layout.block_size, reuse=True)
    rows = np.array([sequences.open(request, tokens).row])
    for end in [*range(chunk, tokens, chunk), tokens]:
        if shortfall := sequences.grow(rows, config.footprint.blocks(end) - sequences.allocated[rows], evict=True):
            return shortfall
        sequences.advance(rows, np.array([end]))
    return sequences.pool.usage().held


@pytest.mark.parametrize("tokens", [32768, 32768 + 13])
def test_a_long_gemma_3_sequence_takes_what_its_windows_need(tokens):
    token_bytes = 2 * 16 * 128 * 2
    needed = (10 * tokens + 52 * 1024) * token_bytes
    config = RankConfig(Layout(GEMMA_3_27B, 32, "bf16", 131072, 262208), int(1.05 * needed))
    assert config.max_tokens >= tokens
    assert needed <= grown(config, tokens, chunk=64) <= 1.05 * needed


@pytest.mark.parametrize("window", [2, 31, 32, 33])
def test_a_window_smaller_than_a_block_leaves_the_pool_to_the_other_group(window):
    layout = Layout((Group("full", (0,), 1, 8), Group("window", (1, 2, 3), 1, 8, window)), 32, "bf16", 1 << 16, 256)
    full, windowed = layout.page_bytes
    config = RankConfig(layout, 100 * full + 2 * windowed)
    assert config.max_tokens == 3200
    assert not isinstance(grown(config, 3200, chunk=32), Shortfall)
    # The same pool, filled the other way round.
    assert len(config.pool().claim({windowed: 35}, evict=False)[windowed]) == 35


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prompt_that_fills_the_pool_is_not_prefilled_a_window_at_a_time(policy):
    groups = Group("full", (0,), 1, 64), Group("window", (1,), 1, 64, window=BLOCK)
    sim = Sim(2048 + 4 * BLOCK, layout=Layout(groups, BLOCK, "fp32", 4096, 1000), policy=policy)
    sim.run(np.arange(2040, dtype=np.uint32) % 1000)
    assert sim.total("steps") <= 10  # each takes half of what is left


@pytest.mark.parametrize("kind", ["full", "window", "chunked"])
def test_the_positions_in_view_are_the_visible_ones(kind):
    group = Group(kind, (0,), 1, 64, None if kind == "full" else 5, sinks=2 * (kind == "window"))
    for query in range(20):
        assert in_view(group, query, 22).tolist() == np.flatnonzero(visible(group, np.arange(22), query)).tolist()


def test_no_slot_is_padded_to_another_groups_size():
    sizes = small, large = Layout(GEMMA_3_27B, 32, "bf16", 131072, 262208).page_bytes
    sent = []
    tier = SlotManager(1, arena_geometry(sizes, 8 * GIB), sizes, 1, send=lambda _, answer: sent.append(answer))
    tier.join(0)
    tier.committed(tier.geometry.slabs)
    wanted = np.array([small] * 2800 + [large] * 32)  # 7.2 GiB, and 36 GiB if all were large
    tier.handle(0, PrepareStore(1, [b"%d" % key for key in range(len(wanted))], wanted, None))
    assert sent[-1].granted
    assert tier.pool.used_bytes == wanted.sum()


def check_geometry(layout, *, tiny_state=False):
    """A page wastes at most 1%. Only the tiny state of an invented model may be rounded up further."""
    for asked in 8 * GIB, 40 * GIB:
        config = RankConfig(layout, asked)
        assert 0.95 * asked <= config.capacity_bytes <= config.geometry.size_bytes <= 1.01 * asked
        assert arena_geometry(layout.page_bytes, asked).capacity_bytes(layout.page_bytes) >= 0.9 * asked
    exact = [group.page_bytes(layout.kv_dtype, layout.block_size) for group in layout.groups]
    for group, page, size in zip(layout.groups, layout.page_bytes, exact, strict=True):
        assert 0 <= page - size <= size // (16 if tiny_state and group.state else 100)


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8", "q4_0"])
def test_a_large_state_beside_small_pages_gets_the_memory_that_was_asked_for(kv_dtype):
    check_geometry(Layout(NEMOTRON_H_56B, 32, kv_dtype, 8192, 131072))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_gets_the_memory_that_was_asked_for(name, tmp_path):
    config = load_config(str(model_folder(name, tmp_path)))
    for kv_dtype in "bf16", "fp8":
        check_geometry(resolve_layout(config, kv_dtype=kv_dtype), tiny_state=name in OURS)
        check_geometry(
            resolve_layout(config, kv_dtype=kv_dtype, block_size=16, draft_layers=True), tiny_state=name in OURS
        )


def test_a_window_as_long_as_the_context_does_not_stand_in_the_way_of_a_shift():
    assert shift_range(Layout((Group("window", (0,), 1, 8, window=64),), 8, "fp32", 64, 10), keep=1) == (1, 32)
