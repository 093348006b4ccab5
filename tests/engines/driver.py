"""Builds batches by hand, over shuffled pages in a pool where everything that is not live is NaN."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtide.core.batch import Batch, Sampling
from kvtide.core.pages.footprint import Footprint
from kvtide.engines.hf import TransformersEngine
from kvtide.layout.resolve import resolve_layout
from kvtide.memory.pool import Pool

POISON = 0xFF  # NaN in every format

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Driver:
    def __init__(self, model, rows=4, tokens=160, block_size=8, kv_dtype=None, **settings):
        self.layout = resolve_layout(model.config, block_size=block_size, kv_dtype=kv_dtype or model.dtype, **settings)
        sizes = np.repeat(self.layout.page_bytes, rows * -(-tokens // block_size))
        stretch = 2 * sizes.max()
        self.offsets = np.append(0, -(-np.random.default_rng(0).permutation(len(sizes)) * stretch // sizes) * sizes)
        self.tables = 1 + np.arange(len(sizes)).reshape(len(self.layout.groups), rows, -1)
        self.history = np.zeros((rows, tokens), np.uint32)
        self.sampling = [Sampling()] * rows
        self.pool = Pool(self.layout, int(len(sizes) * stretch), model.device)
        self.pool.bytes.fill_(POISON)
        self.engine = TransformersEngine(model, self.pool)
        self.steps = 0

    def batch(self, rows, starts, counts, samples=False, drafts=0):
        fields = np.broadcast_arrays(np.array(rows), starts, counts, samples, drafts)
        return Batch(*map(np.array, fields), self.layout, self.history, self.sampling, self.tables, self.offsets)

    def generate(self, prompts, new, chunk=19, drafts=0, sampling=None):
        """Each prompt's next `new` tokens. Prompts go in by chunks, so short ones decode beside long ones."""
        self.pool.bytes.fill_(POISON)
        self.sampling = sampling or [Sampling()] * len(prompts)
        for row, prompt in enumerate(prompts):
            self.history[row, : len(prompt)] = prompt
        lengths = np.array([len(prompt) for prompt in prompts])
        goals, done = lengths + new, np.zeros_like(lengths)
        self.steps = 0
        while len(rows := np.flatnonzero(lengths < goals)[::-1]):
            counts = np.minimum(lengths - done, chunk)[rows]
            room = np.minimum(goals - lengths - 1, drafts)[rows]
            sampled = self.engine.forward(
                self.batch(rows, done[rows], counts, done[rows] + counts == lengths[rows], room)
            )
            for row, tokens in zip(rows, np.split(sampled.tokens, sampled.counts.cumsum()), strict=False):
                self.history[row, lengths[row] : lengths[row] + len(tokens)] = tokens
            lengths[rows] += sampled.counts
            done[rows] += counts + np.maximum(sampled.counts - 1, 0)
            self.steps += 1
            self._poison_slid_out(rows, done)
        return [self.history[row, goal - new : goal].tolist() for row, goal in enumerate(goals)]

    def _poison_slid_out(self, rows, done):
        for row in rows:
            for group, block in np.argwhere(~Footprint(self.layout).live(int(done[row]))):
                offset = self.offsets[self.tables[group, row, block]]
                self.pool.bytes[offset : offset + self.layout.page_bytes[group]] = POISON


def random_prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, 256, length).tolist() for length in lengths]


def reference(path, prompts, new, auto_class=AutoModelForCausalLM):
    """What `generate` gives. Eager, because the other implementations skip soft-capping."""
    model = auto_class.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    model.generation_config.eos_token_id = None
    inputs = [torch.tensor([prompt]) for prompt in prompts]
    settings = {"max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    return [model.generate(x, attention_mask=torch.ones_like(x), **settings)[0, -new:].tolist() for x in inputs]
