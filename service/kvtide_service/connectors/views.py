"""Seeing an engine's tensors as the pools that movers take."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvtide.errors import InputError


def as_pool(tensor: Tensor, pages: int, page_stride: int, page: Iterable[tuple[int, int]]) -> Tensor:
    """uint8 [pages, fragments, fragment_bytes], from where `tensor` starts.

    `page` has the length and stride of each of one page's dimensions. Strides count elements of `tensor`.
    """
    size, given = tensor.element_size(), sorted((stride, length) for length, stride in page if length > 1)
    runs = [(1, size)]  # stride and length in bytes, innermost first
    for stride, length in given:
        if stride * size == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * length
        else:
            runs.append((stride * size, length))
    if len(runs) > 2:
        raise InputError(
            f"kvtide cannot move pages with the strides and lengths {given}: their pieces are not evenly spaced. "
            "Choose another KV layout."
        )
    (_, fragment_bytes), (fragment_stride, fragments) = [*runs, (runs[0][1], 1)][:2]
    shape, strides = (pages, fragments, fragment_bytes), (page_stride * size, fragment_stride, 1)
    pool = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return pool.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * size, shape, strides)
