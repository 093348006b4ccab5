"""Running an unmodified model on one packed batch, through transformers' attention interface."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache

from kvtide.core.batch import Batch
from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.engines.decode import Attend, plan_attention
from kvtide.engines.model import LoadedModel
from kvtide.ops.paged import PagedKV

IMPLEMENTATION = "kvtide"  # no mask function is registered under this name, so the model builds no masks

# What models pass to attention that changes nothing here. Windows come from the layout.
IGNORED = frozenset({"position_ids", "cache_position", "sliding_window", "is_causal", "use_cache", "return_dict"})


def run_packed(model: LoadedModel, kv: PagedKV, batch: Batch, tokens: Tokens, wanted: Ints) -> Tensor:
    """Write the KV of the batch's `tokens`, and return the logits [wanted, vocab] at those places among them."""
    step = _Step(kv, batch)
    # Not every model hands extra arguments down to its attention.
    previous = _current.set(step)
    try:
        return model.logits(IMPLEMENTATION, tokens, step.positions, wanted, step)
    finally:
        _current.reset(previous)


class _Step(Cache):
    """The state of one forward pass. The model sees an empty cache, since the KV is in the pool."""

    def __init__(self, kv: PagedKV, batch: Batch) -> None:
        super().__init__(layers=[])
        self.positions = batch.positions()
        self._kv = kv
        self._batch = batch
        rows = batch.rows.repeat(batch.counts)
        self._new = {g: kv.index(g, *batch.locate(g, rows, self.positions)) for g in set(kv.group_of.values())}
        self._shared_layers = dict(batch.layout.shared_layers)
        self._plans: dict[tuple[int, int], Attend] = {}

    def get_seq_length(self, layer_idx: int | None = None) -> Any:
        """Return an offset for each token, because Llama 4's layers derive positions from their cache's length."""
        if layer_idx is None:
            return 0
        return torch.as_tensor(self.positions - np.arange(len(self.positions)), device=self._kv.pool.device)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Store MLA's latent and rotary part, each [1, 1, tokens, width]. The model passes them nowhere else."""
        group = self._kv.group_of[layer_idx]
        if self._batch.layout.groups[group].kind == "mla":
            self._kv.scatter(
                layer_idx, self._new[group], [torch.cat((key_states, value_states), -1)[0].transpose(0, 1)]
            )
        return key_states, value_states

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, *extras: Any) -> Tensor:
        """q, k, v [tokens, heads, head_dim] -> [tokens, heads, head_dim]"""
        layer = module.layer_idx
        group = self._kv.group_of[layer]
        heads = q.shape[1]
        if (group, heads) not in self._plans:
            self._plans[group, heads] = plan_attention(self._kv, self._batch, group, heads, q.dtype)
        attention = self._plans[group, heads]
        if self._batch.layout.groups[group].kind != "mla":
            if layer not in self._shared_layers:
                self._kv.scatter(layer, self._new[group], (k, v))
            return attention(layer, q, scale, *extras)
        # Fold the latent's up-projection into the queries and the output, so the context is never expanded.
        up = module.kv_b_proj.weight.unflatten(0, (heads, -1))  # [heads, plain key + value, latent]
        plain = up.shape[1] - v.shape[-1]
        q = torch.cat((torch.einsum("thd,hdl->thl", q[..., :plain], up[:, :plain]), q[..., plain:]), -1)
        return torch.einsum("thl,hdl->thd", attention(layer, q, scale, *extras)[..., : up.shape[2]], up[:, plain:])


_current: ContextVar[_Step] = ContextVar("step")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
    options["attention_mask"] = attention_mask
    for name, option in options.items():
        if name not in IGNORED and (isinstance(option, Tensor) or option):
            raise NotImplementedError(f"its attention takes {name}")
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _current.get().attend(module, q, k, v, scale, softcap, s_aux)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
