"""The transformers engine: an unmodified causal LM over the paged pool.

model = load_model("openai-community/gpt2", "fp32", "cpu")  # first, so that the pool can take the remaining memory
layout = resolve_layout(model.config, kv_dtype="fp32")
engine = TransformersEngine(model, Pool(layout, layout.bytes_for(4096), "cpu"))
"""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvtide.core.batch import Batch, Sampled
from kvtide.core.pages.arrays import spans
from kvtide.engines.drafts import accept, propose
from kvtide.engines.limits import OTHER_ENGINES, check_layout, check_own_windows
from kvtide.engines.model import LoadedModel, load_model
from kvtide.engines.packed import run_packed
from kvtide.engines.probe import Probe, Run
from kvtide.engines.sampling import logprobs_of, sample
from kvtide.engines.serial import run_serial
from kvtide.errors import InputError
from kvtide.memory.pool import Pool
from kvtide.ops.formats import FORMATS
from kvtide.ops.paged import PagedKV

__all__ = ["LoadedModel", "TransformersEngine", "load_model"]

log = logging.getLogger(__name__)


class TransformersEngine:
    """Runs a whole batch in one forward pass (`packed`), or else one sequence at a time.

    The constructor tries both ways on a few tokens, and raises `InputError` if neither gives the model's own logits.
    `identity` is a SHA-256 of the weights, their dtype, the config and any fp8 scales, which are measured here.
    """

    @torch.inference_mode()
    def __init__(self, model: LoadedModel, pool: Pool) -> None:
        check_layout(model.config, pool.layout)
        self.model = model
        probe = Probe(model)
        self._run: Run = run_packed
        if unpackable := probe.mismatch(run_packed):
            if mismatch := probe.mismatch(run_serial):
                raise InputError(f"the transformers engine cannot run {model.name}: {mismatch}. {OTHER_ENGINES}")
            check_own_windows(model.config, pool.layout)
            log.warning("%s runs one sequence at a time, because in a packed batch %s", model.name, unpackable)
            self._run = run_serial
        self.packed = self._run is run_packed
        scales = probe.fp8_scales() if FORMATS[pool.layout.kv_dtype].scaled else None
        self.identity = model.identity
        if scales:
            self.identity = hashlib.sha256(model.identity + repr(sorted(scales.items())).encode()).digest()
        self.kv = PagedKV(pool, scales)
        with suppress(InputError):  # only a shift needs it
            self.kv.rope = model.rope()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Sampled:
        """Write the KV of the batch's new tokens and of their drafts, and pick the next tokens."""
        room = np.where(batch.samples, batch.drafts, 0)
        drafted, drafts = propose(batch.history, batch.rows, batch.starts + batch.counts, room)
        tokens = np.insert(batch.input_ids(), batch.counts.cumsum().repeat(drafted), drafts)
        step = replace(batch, counts=batch.counts + drafted)
        # A sequence picks a token after its last one, and after each draft. In mid-prompt the pick is not used: it is
        # made so that KV that is not finite fails the step, before it is cached.
        picked = drafted + 1
        wanted = spans(step.counts.cumsum() - picked, picked)
        logits = self._run(self.model, self.kv, step, tokens, wanted)
        rows = batch.rows.repeat(picked)
        # A shift reuses positions, so count the discarded tokens too, or the random numbers would repeat.
        counted = step.positions()[wanted] + 1 + (0 if batch.discarded is None else batch.discarded[rows])
        logits = logits[:, : batch.layout.vocab_size]
        settings = [batch.sampling[row] for row in rows.tolist()]
        picks = sample(logits, settings, counted)
        counts = np.where(batch.samples, accept(drafted, drafts, picks), 0)
        kept = spans(picked.cumsum() - picked, counts)
        logprobs = logprobs_of(logits, settings, picks)[kept] if batch.wants_logprobs else None
        return Sampled(counts, picks[kept], logprobs)

    @torch.inference_mode()
    def logits(self, batch: Batch) -> Tensor:
        """Write the KV of the batch's new tokens, and return the logits after each: [sum of counts, vocab]."""
        return self._run(self.model, self.kv, batch, batch.input_ids(), np.arange(batch.counts.sum()))
