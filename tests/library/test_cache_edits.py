"""Random edits, forks, suspensions, offloads and compactions, against a dense copy of each sequence."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from kvtide import InputError, KVCache, Shortfall
from kvtide.core.pages.pool import ABSENT
from kvtide.layout.groups import Group, Layout
from kvtide.ops.formats import FORMATS
from kvtide.ops.rope import Rope
from kvtide.sim.audit import audit_host, audit_pool

BLOCK, LONGEST, VOCAB = 4, 48, 3
ROPE = Rope({layer: 50.0 ** -torch.linspace(0, 1, 12) for layer in (0, 1, 3)})
GROUPS = {
    "full": [Group("full", (0, 2), 1, 32)],
    "window": [Group("window", (0,), 1, 32, window=7, sinks=2)],
    "mixed": [Group("mla", (0,), 1, 96), Group("window", (1, 2), 1, 32, window=10), Group("full", (3,), 1, 32)],
}


def sees(group, length):
    return [i for i in range(length) if group.window is None or i > length - group.window or i < group.sinks]


@dataclass
class Dense:
    """`kv[layer]` is [planes, computed, kv_heads, head_dim], as a read should decode it."""

    tokens: list
    positions: list  # one more than the tokens: the last is the next token's
    kv: dict
    edits: tuple = ()  # what has made its KV differ from what its tokens alone would give: (index, mark)


class Trial:
    def __init__(self, groups, kv_dtype, seed):
        self.random, self.format, self.done = np.random.default_rng(seed), FORMATS[kv_dtype], Counter()
        self.layout = Layout(tuple(groups), BLOCK, kv_dtype, LONGEST, VOCAB)
        self.groups = {layer: group for group in groups for layer in group.layers}
        self.host_bytes = [0, 5, 60][seed % 3] * max(4096, self.layout.block_bytes)
        tokens = 32 if len(groups) == 1 and groups[0].window else 64
        self.cache = KVCache(self.layout, device_tokens=tokens, host_bytes=self.host_bytes, rope=ROPE)
        self.dense = {}

    def stored(self, values):
        return self.format.decode(self.format.encode(values)).float()

    def compute(self, dense, layer, start, end):
        """As in a model, a token's KV depends on its position, on the tokens before it, and on their edits."""
        group, rows = self.groups[layer], []
        for index in range(start, end):
            past = layer, dense.tokens[: index + 1], dense.positions[index], [e for e in dense.edits if e[0] <= index]
            rows.append(np.random.default_rng(zlib.crc32(repr(past).encode())).normal(size=2 * 96))
        values = np.reshape(rows, (-1, 2, 1, 96))[:, : group.planes, :, : group.head_dim]
        return torch.tensor(values, dtype=torch.float32).transpose(0, 1)

    def pick(self, state="running"):
        handles = [handle for handle in self.dense if handle.state == state]
        return handles[self.random.integers(len(handles))] if handles else None

    def open(self):
        other = self.pick()
        prompt = (other.tokens[: self.random.integers(LONGEST - 8)] if other else []) + self.draw(5)
        if isinstance(handle := self.cache.open(prompt), Shortfall):
            return handle
        dense = self.dense[handle] = Dense(prompt, list(range(len(prompt) + 1)), {})
        dense.kv = {layer: self.stored(self.compute(dense, layer, 0, handle.computed)) for layer in self.groups}
        self.done["hit"] += handle.computed > 0
        return None

    def draw(self, most):
        return self.random.integers(VOCAB, size=self.random.integers(1, most + 1)).tolist()

    def extend(self):
        handles = [h for h in self.dense if h.state == "running" and len(h.tokens) < LONGEST - 6]
        if not (handles := [handle for handle in handles if self.random.random() < 0.7]):
            return None
        new = [self.draw(6) for _ in handles]
        if isinstance(step := self.cache.extend(handles, new, limit=int(self.random.choice([3, 12]))), Shortfall):
            return step
        dense, ends = [self.dense[handle] for handle in handles], step.starts + step.counts
        for d, some in zip(dense, new, strict=True):
            d.tokens, d.positions = d.tokens + some, d.positions + [d.positions[-1] + 1 + i for i in range(len(some))]
        spans = list(zip(dense, step.starts, ends, strict=True))
        assert step.tokens.tolist() == [token for d, a, b in spans for token in d.tokens[a:b]]
        assert step.positions.tolist() == [position for d, a, b in spans for position in d.positions[a:b]]
        kept = np.where(self.random.random(len(ends)) < 0.2, self.random.integers(step.counts + 1), step.counts)
        for layer in self.groups:
            values = [self.compute(d, layer, a, b) for d, a, b in spans]
            self.cache.write(step, layer, *torch.cat(values, 1))
            for d, some, count in zip(dense, values, kept, strict=True):
                d.kv = d.kv | {layer: torch.cat([d.kv[layer], self.stored(some[:, :count])], 1)}
        self.cache.commit(step, kept)
        for (d, start, end), count in zip(spans, kept, strict=True):
            if start + count < end:
                d.tokens, d.positions = d.tokens[: start + count], d.positions[: start + count + 1]
        return None

    def cut(self):
        if not (handle := self.pick()) or not (computed := handle.computed):
            return None
        # Half of the cuts keep to the first tokens, where a window allows them.
        reach = computed if self.random.random() < 0.5 else max(1, computed - 9)
        start, end = sorted(self.random.choice(reach + 1, 2, replace=False).tolist())
        end = computed if self.random.random() < 0.2 else end
        shifting, removed, dense = self.random.random() < 0.5, end - start, self.dense[handle]
        left = [index for index in range(computed) if not start <= index < end]
        if any({left[i] for i in sees(g, len(left))} - {*sees(g, computed)} for g in self.layout.groups):
            with pytest.raises(InputError, match="back into view"):
                self.cache.remove(handle, start, end)
            return None
        if shortfall := (self.cache.shift if shifting else self.cache.remove)(handle, start, end):
            return shortfall
        dense.tokens = dense.tokens[:start] + dense.tokens[end:]
        later = [position - removed * shifting for position in dense.positions[end:]]
        if len(dense.tokens) == start:
            later = [dense.positions[start]]
        elif end < computed or not shifting:
            dense.edits += ((start, self.random.random()),)
        dense.positions = dense.positions[:start] + later
        dense.kv = {layer: values[:, left] for layer, values in dense.kv.items()}
        for layer, values in dense.kv.items():
            if shifting and ROPE.rotates(layer):
                values[0, start:] = self.stored(ROPE.rotate(layer, values[0, start:], -removed))
        self.done["roll back" if end == computed else "shift" if shifting else "remove"] += 1
        return None

    def fork(self):
        if not (parent := self.pick()):
            return None
        if isinstance(child := self.cache.fork(parent), Shortfall):
            return child
        self.dense[child] = replace(self.dense[parent])
        self.done["fork"] += 1
        return None

    def suspend(self):
        if handle := self.pick():
            self.cache.suspend(handle)

    def resume(self):
        if not (handle := self.pick("suspended")):
            return None
        dense, had = self.dense[handle], handle.computed
        if shortfall := self.cache.resume(handle, recompute_edited=True):
            return shortfall
        if self.host_bytes > 50 * self.layout.block_bytes:
            assert handle.computed >= had
        kept = min(had, handle.computed)
        found = {layer: self.stored(self.compute(dense, layer, kept, handle.computed)) for layer in self.groups}
        dense.kv = {layer: torch.cat([values[:, :kept], found[layer]], 1) for layer, values in dense.kv.items()}
        self.done["loaded"] += handle.cached.host > 0
        self.done["lost"] += handle.computed < had
        return None

    def close(self):
        if handle := self.pick() or self.pick("suspended"):
            self.cache.close(handle)
            del self.dense[handle]

    def compact(self):
        self.cache.compact()

    def run(self, steps):
        acts = [self.open, self.extend, self.cut, self.fork, self.suspend, self.resume, self.close, self.compact]
        for act in self.random.choice(acts, steps, p=np.array([2, 9, 5, 2, 2, 3, 1, 1]) / 25):
            if shortfall := (self.close if len(self.dense) > 4 else act)():
                assert shortfall.needed_bytes > shortfall.available_bytes
                self.done["shortfall"] += 1
                self.check()
                (self.suspend if self.random.random() < 0.7 else self.close)()
            self.check()
        while self.dense:
            self.close()
        assert all(tier.held == tier.in_flight == 0 for tier in self.cache.usage())

    def check(self):
        self.cache.usage()  # waits for the copies, so that a seed repeats
        cache = self.cache._cache
        tables = cache.tables.tables[:, list(cache.tables.by_row)]
        suspended = [suspended.pages[suspended.resident] for suspended in cache.offloader.suspended.values()]
        audit_pool(cache.pool, [tables[tables != ABSENT], *suspended], cache.host_client.pages_in_flight())
        audit_host(self.cache._tiers.host.tier.slots, self.host_bytes)
        for handle, dense in self.dense.items():
            assert handle.tokens == dense.tokens
            for layer, group in self.groups.items() if handle.state == "running" else ():
                assert dense.kv[layer].shape[1] == handle.computed
                got = torch.stack(self.cache.read(handle, layer))
                assert torch.equal(got, dense.kv[layer][:, sees(group, handle.computed)])


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("number", "kv_dtype"), list(enumerate(FORMATS)))
def test_random_edits_match_a_dense_reference(number, kv_dtype, groups):
    done = Counter()
    for seed in range(3 * number, 3 * number + 3):
        trial = Trial(GROUPS[groups], kv_dtype, seed)
        with trial.cache:
            trial.run(90)
        done += trial.done
    assert {"hit", "shift", "remove", "fork", "loaded"} <= done.keys()
