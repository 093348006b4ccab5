"""Where a prompt parted from an earlier one, and what that cost."""

import numpy as np
import pytest

from kvtide.core.coordinator import prefix_breaks
from kvtide.core.coordinator.fingerprints import SPACING, fingerprints
from kvtide.core.coordinator.prefix_breaks import PrefixBreaks
from kvtide.core.coordinator.recent_prompts import SAMPLES
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.epochs import BY_SALT, PLAIN, Epochs, Scope
from kvtide.core.protocol.request import new_request
from simulated import Sim, tokens

SIZE = 32
ANN, BOB = Scope("ann"), Scope("bob")


class Service:
    """`PrefixBreaks` in front of a cache that keeps everything, or nothing."""

    def __init__(self, seed=0, caches=True):
        self.breaks, self._epochs = PrefixBreaks({"ann": 0.5, "bob": 0.5}), Epochs(["ann", "bob"], 1)
        self._cached, self._caches, self._random = set(), caches, np.random.default_rng(seed)

    def text(self, length):
        """Some tokens are far more common than others, as in real text."""
        return (self._random.zipf(1.1, length) % 100_000).tolist()

    def send(self, prompt, scope=ANN, **options):
        request = new_request(0, np.array(prompt, np.uint32), 1, self._epochs.root(scope), SIZE, reuse=True)
        known_tokens = SIZE * len(self._cached.intersection(request.keys))
        self._cached.update(request.keys if self._caches else ())
        return self.breaks.observe(RequestState(request, 0, scope=scope, **options), known_tokens, SIZE)

    def converse(self, messages, start=2, **options):
        """Send the turns of a conversation that breaks nothing."""
        assert not any(self.send(joined(messages[:end]), **options) for end in range(start, len(messages) + 1))


def joined(messages):
    return [token for message in messages for token in message]


def parting(one, other):
    return next(index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


def in_blocks(start, end):
    return range(start // SIZE * SIZE, end // SIZE * SIZE)


# Each takes a system prompt, four tools and twelve messages.
CHANGES = {
    "a timestamp": lambda m: [[*m[0][:9], 200_000, *m[0][10:]], *m[1:]],
    "a longer timestamp": lambda m: [[*m[0][:200], 200_000, 7, 7, *m[0][201:]], *m[1:]],
    "the first token": lambda m: [[200_000], *m],
    "reordered tools": lambda m: [m[0], m[3], m[1], m[4], m[2], *m[5:]],
    "an edited message": lambda m: [*m[:8], [200_000, *m[8][50:]], *m[9:]],
    "a late edit": lambda m: [*m[:14], [200_000, *m[14]], *m[15:]],
    "a dropped message": lambda m: [*m[:6], *m[7:]],
    "most messages dropped": lambda m: [*m[:5], *m[13:]],
}


@pytest.mark.parametrize("caches", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_break_is_found_at_its_token_with_its_cost(change, caches):
    for seed in range(5):
        service = Service(seed, caches)
        messages = [service.text(600) for _ in range(17)]
        service.converse(messages, start=6)
        before, changed = joined(messages), joined(CHANGES[change](messages))
        token = parting(before, changed)
        found = service.send(changed + service.text(300))
        assert found == (token, True, in_blocks(token, min(len(before), len(changed))))


def test_a_timestamp_is_found_in_every_turn_of_conversations_that_share_a_system_prompt():
    service = Service()
    system, histories = service.text(4000), [[] for _ in range(20)]
    for turn in range(4):
        for number, history in enumerate(histories):
            repeated = 1 + len(system) + len(history)
            history += service.text(700)
            found = service.send([*system[:100], 200_000 + 100 * turn + number, *system[100:], *history])
            assert found == ((100, True, in_blocks(100, repeated)) if turn or number else None)
    assert len(service.breaks.prompts["ann"]) == len(histories)


@pytest.mark.parametrize("caches", [True, False])
def test_prompts_that_share_only_a_system_prompt_and_a_chat_template_break_nothing(caches):
    service = Service(caches=caches)
    system, template = service.text(3000), service.text(40)
    for length in (20, 100, 300, 1000) * 10:
        service.converse([system, *(service.text(length) + template for _ in range(4))])
        assert not service.send(service.text(3 * length))


def test_a_retry_a_fork_and_a_rewritten_end_break_nothing():
    service = Service()
    service.converse(messages := [service.text(600) for _ in range(6)])
    whole = joined(messages)
    for prompt in whole, whole[:-5] + service.text(600), whole[:2000] + service.text(2000), whole[:1000]:
        assert not service.send(prompt)


def test_a_conversation_that_reads_the_same_file_as_another_breaks_nothing():
    service = Service()
    system, file = service.text(1000), service.text(5000)
    for _ in range(3):
        service.converse([system, service.text(300), file])


def test_a_lease_and_the_request_that_follows_it_have_the_same_break_and_a_retry_has_none():
    service = Service(caches=False)
    service.send(prompt := service.text(2000))
    found = [service.send([1, *prompt], lease_ttl_s=ttl_s) for ttl_s in (10, 0, 0)]
    assert found == [(0, True, in_blocks(0, 2000))] * 2 + [None]


@pytest.mark.parametrize("other", [BOB, Scope("ann", salt="other"), Scope("ann", adapter="other")])
def test_another_scope_neither_finds_a_prompt_nor_pushes_it_out(other, monkeypatch):
    monkeypatch.setattr(prefix_breaks, "MAX_PROMPTS", 32)
    monkeypatch.setattr(prefix_breaks, "MAX_TOKENS", 40_000)
    service = Service()
    service.send(prompt := service.text(2000))
    assert not service.send([*prompt[:1500], 200_000, *prompt[1500:]], other)
    for _ in range(100):
        service.send(service.text(2000), other)
    assert service.send([*prompt[:1500], 200_001, *prompt[1500:]]) == (1500, True, in_blocks(1500, 2000))


def test_memory_is_bounded_and_beyond_the_kept_tokens_a_break_is_placed_by_its_block(monkeypatch):
    monkeypatch.setattr(prefix_breaks, "MAX_PROMPTS", 64)
    monkeypatch.setattr(prefix_breaks, "MAX_TOKENS", 40_000)
    service = Service()
    recent, prompts = service.breaks.prompts_of("ann"), [service.text(4000) for _ in range(100)]
    for prompt in prompts:
        service.converse([prompt[start : start + 400] for start in range(0, 4000, 400)], start=1)
        assert len(recent) <= 32 and len(recent._by_fingerprint) <= 32 * 2 * SAMPLES
        assert recent.tokens == sum(len(one.tokens) for one in recent._by_key.values()) <= 20_000
    early, late = prompts[-20:-18]
    assert service.send([*early[:50], 200_000, *early[50:]]) == (50, True, in_blocks(50, 4000))
    assert service.send([*late[:2001], 200_000, *late[2001:]]) == (1984, False, in_blocks(2001, 4000))


@pytest.mark.parametrize("block_size", [1, 32, 528])
def test_any_mix_of_pieces_gives_a_break_within_the_prompt_or_none(block_size, monkeypatch):
    monkeypatch.setattr(prefix_breaks, "MAX_PROMPTS", 16)
    monkeypatch.setattr(prefix_breaks, "MAX_TOKENS", 30_000)
    breaks, random, reported = PrefixBreaks({"": 1.0}), np.random.default_rng(0), 0
    pieces = [tokens(seed, 100 * seed + 1) % (1000 if seed % 3 else seed // 3 + 1) for seed in range(8)]
    for _ in range(400):
        prompt = np.concatenate([pieces[index] for index in random.integers(8, size=random.integers(1, 9))])
        entry = RequestState(new_request(0, prompt, 1, b"root", block_size, reuse=True), 0)
        known_tokens = int(random.integers(len(prompt) + 1) * random.integers(2))
        if found := breaks.observe(entry, known_tokens, block_size):
            assert known_tokens <= found.lost.start < found.lost.stop < len(prompt) and found.token < len(prompt)
            reported += 1
    assert reported


def test_fingerprints_survive_any_shift_and_a_run_of_one_token_has_few():
    prompt = np.arange(2000, dtype=np.uint32)
    whole = fingerprints(prompt, 0, 2000, b"root").values
    assert 2000 / SPACING / 2 < len(whole) < 2 * 2000 / SPACING
    for shift in range(40):
        shifted = fingerprints(prompt[shift:], 0, 2000 - shift, b"root").values
        assert len(shifted) > len(whole) - 4 and shifted == whole[-len(shifted) :]
    assert len(fingerprints(0 * prompt, 0, 2000, b"root").values) <= 4 * 2000 / SPACING


def test_the_lost_tokens_are_counted_in_place_of_never_seen_until_an_invalidation_forgets_the_prompt():
    sim, prompt = Sim(4096), tokens(1, 512)
    sim.run(prompt)
    found = sim.run(np.insert(prompt, 19, 999)).hit.prefix_break
    assert found == (19, True, range(19, 512))
    assert +sim.model.hit_stats.tokens == {"never_seen": 512 + 1, "device": 19, "prefix_break": 512 - 19}
    sim.coordinator.cache_ops.invalidate(PLAIN, BY_SALT, sim.clock.now_s)
    assert not sim.coordinator.cache_ops.prefix_breaks.prompts[""].tokens
    assert not sim.run(np.insert(prompt, 3, 999)).hit.prefix_break
