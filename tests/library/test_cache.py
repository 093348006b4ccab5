import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from kvtide import InputError, KVCache, KVLostError, Shortfall
from kvtide.layout.groups import Group, Layout, State
from kvtide.memory.arena import Arena
from kvtide.ops.rope import Rope
from kvtide.transfer.cpu import CpuCopier

BLOCK = 4
FULL = Group("full", (0,), 1, 64)
WINDOW = Group("window", (1, 2, 3), 1, 64, window=6)
STATE = Group("state", (4, 5), 0, 0, state=State(1000, 6, "fp32", "fp16"))
ROPE = Rope({0: 100.0 ** -torch.linspace(0, 1, 32)})
PAGE = BLOCK * 2 * 64 * 4
PROMPT = list(range(10, 23))


@pytest.fixture
def make():
    caches = []

    def make(*groups, blocks=16, **settings):
        layout = Layout(groups or (FULL,), BLOCK, "fp32", 64, 256)
        caches.append(KVCache(layout, **{"device_bytes": blocks * layout.block_bytes, "rope": ROPE} | settings))
        return caches[-1]

    yield make
    for cache in caches:
        cache.shutdown()


def run(cache, sequence, tokens=(), accepted=None):
    """A step in which each token's K and V are its id, and a layer's state is the sum of the tokens so far."""
    step = cache.extend([sequence], [tokens])
    for number, group in enumerate(cache.layout.groups):
        for layer in group.layers:
            if group.state:
                snapshots, table, start = cache.state(layer)[0], step.block_tables[number][0], step.starts[0]
                total = snapshots[table[(start - 1) // BLOCK], 0].item() if start else 0
                pages = step.slot_mappings[number][step.snapshots] // BLOCK
                snapshots[pages] = total + step.tokens.cumsum(0)[step.snapshots, None].float()
            else:
                cache.write(step, layer, *[step.tokens[:, None, None].expand(-1, 1, 64).float()] * 2)
    cache.commit(step, accepted)
    return step


def filled(cache, prompt=PROMPT, **settings):
    sequence = cache.open(prompt, **settings)
    run(cache, sequence)
    return sequence


def values(cache, sequence, layer=0):
    return cache.read(sequence, layer)[1][:, 0, 0].tolist()


def flush(cache, blocks=16):
    """Push everything that is cached off the device."""
    cache.close(filled(cache, [200] * min(64, blocks * BLOCK)))


def test_importing_the_package_loads_no_torch():
    code = "import sys, kvtide; sys.exit('torch' in sys.modules or hasattr(kvtide, 'nothing'))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_tables_and_slots_address_the_views_in_every_group(make):
    cache = make(FULL, WINDOW)
    long, short = filled(cache), cache.open([1, 2])
    step = cache.extend([short, long], [[3], [4, 5]])
    assert (step.tokens.tolist(), step.positions.tolist()) == ([1, 2, 3, 4, 5], [0, 1, 2, 13, 14])
    assert (step.query_starts.tolist(), step.lengths.tolist()) == ([0, 3, 5], [3, 15])
    for layer in (0, 2):
        group, pages = cache.group_of(layer), cache.view(layer)[1]
        slots, table = step.slot_mappings[group], step.block_tables[group]
        assert (table.dtype, table.shape, slots.dtype) == (torch.int32, (2, 4), torch.int64)
        pages[slots // BLOCK, slots % BLOCK] = step.tokens[:, None, None].float()
        by_table = pages[table].flatten(1, 2)[:, :, 0, 0]
        assert (by_table[0, :3].tolist(), by_table[1, 8:15].tolist()) == ([1, 2, 3], [*PROMPT[8:], 4, 5])
        assert values(cache, long, layer) == [*PROMPT[8 if group else 0 :], 4, 5]
    assert len(set(step.block_tables[1][1].tolist())) == 2  # what has slid out names a page of the sequence's own


def test_a_prompt_hits_whole_blocks_and_the_start_of_another(make):
    cache = make()
    cache.close(filled(cache))
    sequence = cache.open([*PROMPT[:10], 99, 98])
    assert sequence.cached == (10, 0)
    run(cache, sequence)
    assert values(cache, sequence) == sequence.tokens
    assert values(cache, filled(cache)) == PROMPT


@pytest.mark.parametrize("other", [{"salt": "b"}, {"adapter_digest": b"b"}, {"media_digests": [b"b"]}])
def test_another_salt_adapter_or_image_misses(make, other):
    cache = make()
    filled(cache, **other)
    assert (cache.open(PROMPT).computed, cache.open(PROMPT, **other).computed) == (0, 12)


@pytest.mark.parametrize("groups", [(FULL,), (WINDOW,), (FULL, WINDOW)])
def test_a_prefix_comes_back_from_the_host_tier(make, groups):
    cache, layer = make(*groups, host_bytes=1 << 20), groups[-1].layers[0]
    cache.close(filled(cache))
    flush(cache)
    sequence = filled(cache)
    assert sequence.cached == (0, 12)
    assert values(cache, sequence, layer) == PROMPT[-5 if layer else 0 :]


def test_a_failed_load_is_a_miss(make, monkeypatch):
    cache = make(host_bytes=1 << 20)
    cache.close(filled(cache))
    flush(cache)
    assert cache.usage().host.cached
    monkeypatch.setattr(CpuCopier, "start", lambda *args: 1 / 0)
    sequence = filled(cache)
    assert (sequence.cached, values(cache, sequence)) == ((0, 0), PROMPT)


def test_rejected_drafts_give_their_pages_back_and_are_never_published(make):
    cache = make()
    sequence = filled(cache)
    run(cache, sequence, [1, 2, 3, 4, 5, 6, 7, 8], accepted=[2])
    assert (sequence.tokens, cache.usage().device.held) == ([*PROMPT, 1, 2], 4 * PAGE)
    assert cache.open([*PROMPT, 1, 2, 3, 4]).computed == 12


def test_a_long_prompt_runs_in_chunks(make):
    cache = make(WINDOW, blocks=4)
    sequence, counts = cache.open(list(range(40))), []
    assert isinstance(cache.extend([sequence]), Shortfall)
    while sequence.computed < 40:
        cache.commit(step := cache.extend([sequence], limit=7))
        counts += step.counts.tolist()
    assert counts == [7] * 5 + [5]


def test_remove_keeps_positions_and_shift_moves_them(make):
    cache = make()
    removed, shifted = filled(cache), filled(cache)
    keys = cache.read(removed, 0)[0][[0, *range(7, 13)]]
    cache.remove(removed, 1, 7), cache.shift(shifted, 1, 7)
    assert removed.tokens == shifted.tokens == values(cache, shifted) == PROMPT[:1] + PROMPT[7:]
    assert torch.equal(cache.read(removed, 0)[0], keys)
    assert torch.equal(cache.read(shifted, 0)[0], torch.cat([keys[:1], ROPE.rotate(0, keys[1:], -6)]))
    assert cache.extend([removed, shifted], [[1], [1]]).positions.tolist() == [13, 7]


def test_shifting_a_fork_leaves_its_sibling_untouched(make):
    cache = make()
    parent = filled(cache)
    child, before = cache.fork(parent), torch.stack(cache.read(parent, 0))
    assert cache.usage().device.held == 5 * PAGE
    cache.shift(child, 2, 5)
    run(cache, child, [1, 2, 3])
    assert torch.equal(torch.stack(cache.read(parent, 0)), before)


@pytest.mark.parametrize("edit", ["shift", "remove"])
def test_edited_pages_never_answer_a_plain_look_up(make, edit):
    cache = make(host_bytes=1 << 20)
    sequence = filled(cache, list(range(24)))
    getattr(cache, edit)(sequence, 4, 8)
    run(cache, sequence, [1, 2, 3, 4, 5])
    cache.suspend(sequence)
    cache.usage()
    # The block that was dropped is as it was, so it may still be found. Those behind it were rewritten.
    assert [cache.open(prompt).computed for prompt in (sequence.tokens, list(range(24)))] == [4, 8]


def test_an_edited_window_resumes_whole_or_from_before_its_edit(make):
    cache = make(replace(WINDOW, sinks=2), blocks=6)
    sequence = filled(cache, list(range(24)))
    cache.remove(sequence, 2, 6)  # the sinks' page now holds tokens 2 and 3, which the sequence no longer has
    cache.suspend(sequence)
    flush(cache, blocks=5)
    cache.resume(sequence, recompute_edited=True)
    assert sequence.computed == 0


@pytest.mark.parametrize("edit", ["shift", "remove"])
def test_an_edited_sequence_whose_kv_was_dropped_is_recomputed_only_on_request(make, edit):
    cache = make(blocks=6)
    sequence = filled(cache, list(range(24)))
    getattr(cache, edit)(sequence, 2, 6)
    cache.suspend(sequence)
    flush(cache, blocks=5)
    with pytest.raises(KVLostError, match="recompute_edited"):
        cache.resume(sequence)
    assert (sequence.state, cache.resume(sequence, recompute_edited=True)) == ("suspended", None)
    assert sequence.computed < 20


def test_tokens_computed_again_after_an_edit_do_not_get_their_old_pages(make):
    cache = make()
    sequence = filled(cache)
    cache.shift(sequence, 1, 2)
    cache.fork(sequence)  # keeps the edited pages on the device
    cache.suspend(twin := cache.fork(sequence))
    cache.remove(sequence, 8, 12)
    run(cache, sequence, twin.tokens[8:])
    cache.suspend(sequence), cache.resume(sequence)
    assert cache.read(sequence, 0)[0][8:, 0, 0].tolist() == twin.tokens[8:]


def test_a_step_has_states_only_where_prompts_part_and_at_its_end(make):
    cache, system = make(FULL, STATE, blocks=64), list(range(9))
    steps = [run(cache, cache.open(system + [token] * 21)) for token in (50, 51, 52)]
    assert [(step.starts[0], step.snapshots.tolist()) for step in steps] == [
        (0, [27, 29]),
        (0, [7, 27, 29]),
        (8, [19, 21]),
    ]
    assert cache.state(4)[0][steps[2].slot_mappings[1][-1] // BLOCK, 0] == sum(system) + 52 * 21


@pytest.mark.parametrize("length", [7, 8, 9])
def test_state_is_restored_to_the_very_token_around_a_block_edge(make, length):
    cache, prompt = make(FULL, STATE, blocks=8, host_bytes=1 << 20), PROMPT[:length]

    def total(sequence, tokens):
        page = run(cache, sequence, tokens).slot_mappings[1][-1] // BLOCK
        return cache.state(5)[0][page].unique().tolist()

    first = filled(cache, prompt)
    second = cache.fork(first)
    cache.suspend(first)
    assert total(second, [1]) == [sum(prompt) + 1]
    cache.close(second)
    for token in range(200, 206):
        cache.close(filled(cache, [token] * 2 * BLOCK))
    again = cache.open(prompt)
    assert again.cached == (0, (length - 1) // BLOCK * BLOCK)
    assert total(again, []) == [sum(prompt)]
    assert cache.resume(first) is None
    assert total(first, [2]) == [sum(prompt) + 2]


def test_a_shortfall_has_its_numbers_and_changes_nothing(make):
    cache = make(blocks=8, host_bytes=1 << 20)
    cache.suspend(waiting := filled(cache, list(range(100, 109))))
    sequence = filled(cache, list(range(23)))
    fork, usage = cache.fork(sequence), cache.usage()
    assert cache.extend([sequence], [[1] * 6]) == Shortfall(2 * PAGE, PAGE)
    assert cache.shift(fork, 1, 2) == Shortfall(5 * PAGE, PAGE)
    assert cache.resume(waiting) == Shortfall(3 * PAGE, PAGE)
    assert cache.open(waiting.tokens) == Shortfall(2 * PAGE, PAGE)
    assert (cache.usage(), values(cache, fork), sequence.tokens) == (usage, list(range(23)), list(range(23)))
    cache.close(fork), cache.close(sequence)
    assert cache.resume(waiting) is None
    assert values(cache, waiting) == waiting.tokens


def test_with_no_host_tier_a_suspended_sequence_gives_up_only_what_is_needed(make):
    cache = make(blocks=6)
    cache.suspend(sequence := filled(cache))
    flush(cache, blocks=4)
    cache.resume(sequence)
    assert run(cache, sequence).tokens.tolist() == PROMPT[8:]
    assert values(cache, sequence) == PROMPT


def test_compacting_closes_the_holes_and_evicts_nothing(make):
    cache = make()
    low, cached, high = cache.open([1] * 20), cache.open([2] * 9), cache.open(PROMPT)
    step = cache.extend([low, cached])
    cache.close(low)
    cache.commit(step)
    run(cache, high), cache.close(cached)
    assert cache.compact() == 6 * PAGE
    assert run(cache, high, [1]).block_tables[0].max() < 6
    assert (values(cache, high), cache.open([2] * 9).computed) == ([*PROMPT, 1], 8)


def test_shrinking_hands_memory_back_and_loses_no_sequence(make):
    cache = make(FULL, WINDOW, blocks=32, host_bytes=4 << 20)
    for start in range(0, 200, 50):
        cache.close(filled(cache, list(range(start, start + 56)), salt="cold"))
    running, suspended = filled(cache), filled(cache, PROMPT[::-1])
    cache.suspend(suspended)
    arena, pool_bytes = cache._tiers.host.arena, 6 * cache.layout.block_bytes
    assert cache.usage().host.cached > 200_000
    usage = cache.shrink(device_bytes=pool_bytes, host_bytes=200_000)
    assert usage.device.total <= pool_bytes + 3 * PAGE
    assert cache.view(0)[0].untyped_storage().nbytes() < pool_bytes + 6 * PAGE
    assert arena.committed_bytes() <= usage.host.total <= 200_000
    cache.resume(suspended)
    assert (values(cache, running), values(cache, suspended)) == (PROMPT, PROMPT[::-1])
    assert cache.shrink(device_bytes=0).device.total >= cache.usage().device.held > 0
    assert values(cache, running, 2) == PROMPT[-5:]


def test_no_step_waits_for_the_host_tier_to_grow(make, monkeypatch):
    go, commit = threading.Event(), Arena.commit
    monkeypatch.setattr(Arena, "commit", lambda *args: go.wait(10) and commit(*args))
    cache = make(host_bytes=1 << 20)
    cache.suspend(sequence := filled(cache))
    assert values(cache, filled(cache, [1, 2])) == [1, 2] and not cache._tiers.host.arena.committed_bytes()
    go.set()
    assert cache.usage().host.held == 4 * PAGE
    cache.resume(sequence)
    assert values(cache, sequence) == PROMPT


def test_the_host_tier_stops_growing_when_memory_is_short(make, monkeypatch, caplog):
    monkeypatch.setattr("kvtide.memory.arena.room_to_grow", lambda memory: 0)
    cache = make(host_bytes=1 << 20)
    cache.suspend(sequence := filled(cache))
    assert cache.usage().host.total == 0 and "memory is short" in caplog.text
    cache.resume(sequence)
    assert values(cache, sequence) == PROMPT


def test_the_last_to_be_suspended_is_the_first_to_lose_its_pages(make):
    cache = make(blocks=4)
    sequences = [filled(cache, [token] * 3) for token in range(4)]
    for sequence in sequences:
        cache.suspend(sequence)
    cache.close(filled(cache, [9] * 7))
    for sequence in sequences:
        cache.resume(sequence)
    assert [(sequence.length, sequence.computed) for sequence in sequences] == [(3, 3), (3, 3), (3, 0), (3, 0)]


def test_a_sequence_can_be_closed_in_mid_step(make):
    cache = make()
    gone, kept = cache.open([1] * 9), cache.open(PROMPT)
    step = cache.extend([gone, kept])
    cache.close(gone)
    cache.commit(step)
    assert (kept.computed, cache.usage().device[1:3]) == (13, (0, 4 * PAGE))


def test_leaving_the_block_ends_every_thread():
    before = set(threading.enumerate())
    with KVCache(Layout((FULL,), BLOCK, "fp32", 64, 256), device_tokens=8, host_bytes=1 << 20) as cache:
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(30)
    assert started and not any(thread.is_alive() for thread in started)
    with pytest.raises(InputError, match="shut down"):
        cache.open(PROMPT)


MISUSES = {
    "is closed": lambda cache, sequence: cache.close(other := cache.open([1])) or cache.extend([other]),
    "is running": lambda cache, sequence: cache.resume(sequence),
    "no sequence of this cache": lambda cache, sequence: cache.fork(Shortfall(1, 0)),
    "cannot drop tokens 3 .. 3": lambda cache, sequence: cache.remove(sequence, 3, 3),
    "cannot drop tokens 3 .. 14": lambda cache, sequence: cache.shift(sequence, 3, 14),
    "cannot drop tokens -1": lambda cache, sequence: cache.shift(sequence, -1, 2),
    "token 7 back into view": lambda cache, sequence: cache.remove(sequence, 12, 13),
    "nothing to run": lambda cache, sequence: cache.extend([sequence]),
    "1 of them distinct": lambda cache, sequence: cache.extend([sequence] * 2, [[1], [2]]),
    "got 0 sequences": lambda cache, sequence: cache.extend([]),
    "token 256 is not": lambda cache, sequence: cache.extend([sequence], [[256]]),
    "flat list": lambda cache, sequence: cache.open("some text"),
    "65 tokens do not fit": lambda cache, sequence: cache.extend([sequence], [[1] * 52]),
    "limit is 0": lambda cache, sequence: cache.extend([sequence], [[1]], limit=0),
    "layer 9 keeps no keys": lambda cache, sequence: cache.view(9),
    "layer 0 has no recurrent": lambda cache, sequence: cache.state(0),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named_and_changes_nothing(make, message):
    cache = make(FULL, WINDOW)
    sequence, usage = filled(cache), cache.usage()
    with pytest.raises(InputError, match=message):
        MISUSES[message](cache, sequence)
    assert (cache.usage(), sequence.tokens, values(cache, sequence)) == (usage, PROMPT, PROMPT)


def test_an_open_step_takes_only_its_own_commit(make):
    cache = make(FULL, STATE)
    sequence = cache.open(PROMPT)
    step = cache.extend([sequence])
    for message, misuse in {
        r"cannot accept \[14\] of \[13\]": lambda: cache.commit(step, [14]),
        "only to a block's edge": lambda: cache.commit(step, [7]),
        "edge that has a snapshot": lambda: cache.commit(step, [8]),
        "a step is open": lambda: cache.fork(sequence),
        r"Give it \[\[13, 1, 64\], ": lambda: cache.write(step, 0, torch.zeros(13, 1, 64)),
    }.items():
        with pytest.raises(InputError, match=message):
            misuse()
    cache.commit(step, np.array([12]))
    with pytest.raises(InputError, match="not the open step"):
        cache.commit(step)
    with pytest.raises(InputError, match="state layers"):
        cache.remove(sequence, 1, 2)
    assert sequence.tokens == PROMPT[:12]


def test_device_tokens_count_the_indexer_too():
    config = AutoConfig.for_model("deepseek_v32", num_hidden_layers=2)
    with KVCache(config, device_tokens=3200, kv_dtype="bf16") as cache:
        assert cache.layout.block_bytes > 32 * cache.layout.bytes_per_token
        assert cache.usage().device.total >= 100 * cache.layout.block_bytes


def test_a_shift_needs_a_rope(make):
    bare = make(rope=None)
    with pytest.raises(InputError, match="Give the cache a rope"):
        bare.shift(filled(bare), 1, 2)
    with KVCache("openai-community/gpt2", device_tokens=32) as cache, pytest.raises(InputError, match="no RoPE"):
        cache.shift(cache.open(PROMPT), 1, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device_tokens": 8}, "either device_tokens or device_bytes"),
        ({"device_bytes": 100}, "cannot hold one block"),
        ({"host_bytes": "1GiB"}, "whole number"),
        ({"block_size": 8}, "its own block_size"),
    ],
)
def test_bad_settings_are_named(make, settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)


def test_suspended_sequences_do_not_count_against_max_sequences(make):
    cache = make(max_sequences=1)
    sequence = filled(cache)
    with pytest.raises(InputError, match="raise max_sequences"):
        cache.open(PROMPT)
    cache.suspend(sequence)
    assert cache.open(PROMPT).computed == 12


def test_removing_the_last_computed_tokens_keeps_the_positions_of_those_still_to_run(make):
    cache = make()
    sequence = cache.open(PROMPT)
    cache.commit(cache.extend([sequence], limit=8))
    cache.remove(sequence, 4, 8)
    cache.commit(step := cache.extend([sequence]))
    assert step.positions.tolist() == list(range(8, 13))
    assert cache.open([*sequence.tokens, 1]).computed == 4


def test_removed_positions_count_against_a_table_of_positions():
    from transformers import GPT2Config

    with KVCache(GPT2Config(n_positions=16, n_layer=1, n_embd=8, n_head=1), device_tokens=64) as cache:
        cache.commit(cache.extend([sequence := cache.open(range(16))]))
        cache.remove(sequence, 1, 9)
        with pytest.raises(InputError, match="context of 16"):
            cache.extend([sequence], [[1]])


def test_keys_that_need_a_gradient_can_be_written(make):
    cache = make()
    sequence, keys = cache.open(PROMPT), torch.ones(len(PROMPT), 1, 64, requires_grad=True)
    cache.write(cache.extend([sequence]), 0, keys, keys)
    assert cache.read(sequence, 0)[0].equal(keys)
