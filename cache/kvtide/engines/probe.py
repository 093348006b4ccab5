"""Comparing kvtide's forward pass with the model's own, on a few tokens in a private pool."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvtide.core.batch import Batch, Sampling
from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.engines.model import LoadedModel
from kvtide.errors import first_line
from kvtide.layout.resolve import resolve_layout
from kvtide.memory.pool import Pool
from kvtide.ops.formats import fp8_scale
from kvtide.ops.paged import PagedKV, Scales

Run = Callable[[LoadedModel, PagedKV, Batch, Tokens, Ints], Tensor]

ROWS = 2
TOKENS = 8
FIRST_STEP = (2, 5)  # tokens of each row; the second step takes the rest

# The error allowed in a token's logits, relative to their spread, and the share of tokens that must keep within it.
# In 16 bits, rounding sends an occasional token to another expert.
TOLERANCES = {"fp32": (2e-3, 1.0), "fp16": (0.03, 0.75), "bf16": (0.15, 0.75)}


class Probe:
    """Two short sequences, with one page in each group of the model's own layout."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        layout = resolve_layout(model.config, block_size=TOKENS, kv_dtype=model.dtype)
        sizes = np.repeat(layout.page_bytes, ROWS)
        # Any stretch of twice the largest page holds a whole page of any group.
        stretches = np.arange(len(sizes) + 1) * 2 * sizes.max()
        self._offsets = np.append(0, -(-stretches[:-1] // sizes) * sizes)  # no page has the id 0
        self._kv = PagedKV(Pool(layout, int(stretches[-1]), model.device))
        # The same everywhere, and away from the ends of the vocabulary, where the special tokens are.
        spread = np.arange(ROWS * TOKENS).reshape(ROWS, TOKENS) * 7919 % max(1, layout.vocab_size // 4)
        self._tokens: Tokens = (layout.vocab_size // 16 + spread).astype(np.uint32)

    def mismatch(self, run: Run) -> str | None:
        """Return why `run` does not give the model's own logits, or None if it does."""
        cut = np.array(FIRST_STEP)
        whole = np.arange(TOKENS)
        try:
            own = [self._model.logits("eager", tokens, whole, whole, None) for tokens in self._tokens]
            for batch in self._batch(np.zeros_like(cut), cut), self._batch(cut, TOKENS - cut):
                got = run(self._model, self._kv, batch, batch.input_ids(), np.arange(batch.counts.sum())).float()
        except Exception as error:  # a model that needs something else fails in its own way
            return first_line(error)
        expected = torch.cat([logits[start:] for logits, start in zip(own, FIRST_STEP, strict=True)]).float()
        if not got.isfinite().all():
            return f"its logits overflow or are NaN in {self._model.dtype}"
        tolerance, share = TOLERANCES[self._model.dtype]
        # GPT-2's logits lie near -100, where bf16's own step is a good part of their spread.
        rounding = expected.abs().mean(-1) * torch.finfo(own[0].dtype).eps
        off = (((got - expected).std(-1) - rounding) / expected.std(-1)).quantile(share)
        return None if off <= tolerance else f"its logits are off by {off:.1%}"

    def fp8_scales(self) -> Scales:
        """Return fp8 scales that suit the KV of the last run."""
        batch = self._batch(np.zeros(ROWS, np.int64), np.full(ROWS, TOKENS))
        rows = batch.rows.repeat(TOKENS)
        positions = batch.positions()
        return {
            layer: [
                fp8_scale(float(p.abs().max())) for p in self._kv.read(layer, *batch.locate(group, rows, positions))
            ]
            for layer, group in self._kv.group_of.items()
        }

    def _batch(self, starts: Ints, counts: Ints) -> Batch:
        return Batch(
            rows=np.arange(ROWS),
            starts=starts,
            counts=counts,
            samples=np.zeros(ROWS, np.bool_),
            drafts=np.zeros_like(counts),
            layout=self._kv.layout,
            history=self._tokens,
            sampling=[Sampling()] * ROWS,
            tables=np.arange(1, len(self._offsets)).reshape(-1, ROWS, 1),
            offsets=self._offsets,
        )
