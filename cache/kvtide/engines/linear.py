"""Faster linear layers for the small batches of decoding on a CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

COPY_BYTES = 2 << 30  # the most memory spent on reordered copies of weights
FEW_ROWS = 64


def prepack_linears(model: nn.Module) -> None:
    """Give fp32 layers on a CPU a copy of their weights in oneDNN's blocked order.

    BLAS reorders the weights on every call, which a few rows cannot amortize. The plain weights stay, because
    embeddings, MLA and some routers read them.
    """
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return
    spent = 0
    for layer in model.modules():
        # Subclasses have a forward of their own.
        if isinstance(layer, nn.Linear | Conv1D) and type(layer) in (nn.Linear, Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if weight.is_cpu and weight.dtype == torch.float32 and (spent := spent + weight.nbytes) <= COPY_BYTES:
                blocked = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
                layer.forward = partial(_linear, layer.forward, blocked, layer.bias)  # type: ignore[method-assign]


def _linear(plain: Callable[[Tensor], Tensor], blocked: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not 0 < x.numel() <= FEW_ROWS * x.shape[-1]:
        return plain(x)
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, blocked, bias, "none", [], "")
    return out
