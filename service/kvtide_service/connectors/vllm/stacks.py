"""Views a worker's KV tensors as pools: one for each run of layers with the same shape and even spacing."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvtide_service.connectors.pages import as_pool
from kvtide_service.connectors.vllm.messages import Stack


def stacks_of(group: int, layers: list[Tensor], backends: list[str]) -> Iterator[tuple[Tensor, Stack]]:
    """Yield each pool with its description for the scheduler. The caller keeps `layers`, which own the memory."""
    for run in _evenly_spaced(_joined(layers)):
        first = run[0]
        apart = run[-1].storage_offset() - first.storage_offset()
        page = [(len(run), int(apart) // max(1, len(run) - 1))]
        page += zip(first.shape[1:], first.stride()[1:], strict=True)
        pool = as_pool(first, len(first), first.stride(0), page)
        order = np.argsort([stride * (length > 1) for length, stride in page], kind="stable").tolist()
        form = backends, first.dtype, len(run), first.shape[1:], order
        yield pool, Stack(group, pool[0].numel(), first.dtype == torch.bfloat16, repr(form))


def _joined(layers: list[Tensor]) -> list[Tensor]:
    """Return the layers as views of one storage. vLLM's extensible cache has one for each, in one address range."""
    storages = list({layer.untyped_storage().data_ptr(): layer.untyped_storage() for layer in layers}.values())
    gaps = {after.data_ptr() - before.data_ptr() for before, after in pairwise(storages)}
    if len(gaps) != 1 or min(gaps) < 0:
        return layers
    start = storages[0].data_ptr()
    size = storages[-1].data_ptr() + storages[-1].nbytes() - start
    whole = torch._C._construct_storage_from_data_pointer(start, layers[0].device, size)
    return [
        layer.new_empty(0).set_(whole, (layer.data_ptr() - start) // layer.element_size(), layer.shape, layer.stride())
        for layer in layers
    ]


def _evenly_spaced(layers: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield runs of like layers that are evenly spaced in one storage. Layers that share KV count once."""

    def kind(layer: Tensor) -> object:
        return layer.untyped_storage().data_ptr(), layer.dtype, layer.shape, layer.stride()

    by_kind: dict[object, list[Tensor]] = {}
    for layer in {layer.data_ptr(): layer for layer in layers}.values():
        by_kind.setdefault(kind(layer), []).append(layer)
    for alike in by_kind.values():
        run: list[Tensor] = []
        for layer in sorted(alike, key=Tensor.data_ptr):
            if len(run) > 1 and layer.data_ptr() - run[-1].data_ptr() != run[1].data_ptr() - run[0].data_ptr():
                yield run
                run = []
            run.append(layer)
        yield run
