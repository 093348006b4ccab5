"""A digest of the weights that a model has in memory, computed on the device that holds them."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from kvtide.core.pages.keys import Key

log = logging.getLogger(__name__)

ROW_WORDS = 1 << 14
CPU_CHUNK_BYTES = 1 << 20  # so that a chunk's products stay in the processor's cache
DEVICE_CHUNK_BYTES = 16 << 20  # its products take twice as much, in an engine that has little memory to spare
# What engines derive from the parameters as they load them, and then compute with: KV scales, and MLA's projections.
# Other buffers are left out, since tables of rotations and scratch space change while the weights do not.
DERIVED = re.compile(r"_?[kvq]_scale(_float)?|W_(U?[KV])\w*|w_([kv]c|scale(_[kv])?)")
# Layers of these classes, in vLLM and in SGLang, compute with a matrix that has such a name. Some kernels move it out
# of the parameters, as oneDNN and Triton's MXFP4 do. A digest without it would be the same for different models.
MATRIX_LAYERS = {"LinearBase", "RoutedExperts", "FusedMoE"}
MATRIX = re.compile(r"weight(_packed)?(\.|$)")


def parameters_digest(models: Iterable[nn.Module]) -> Key | None:
    """Return the digest of the models' parameters, or None if they have none or some cannot be read.

    The bytes are cut into rows of 32-bit words. The device multiplies each word by a fixed random number for its
    place, and sums each row modulo 2^64. The sums go into SHA-256, in order, with each tensor's name, type and shape.
    So one changed word always changes the digest, and any other change is missed less than one time in 2^32.
    """
    hasher = hashlib.sha256()
    sums: list[Tensor] = []
    try:
        with torch.inference_mode():
            for name, value in (item for model in models for item in _weights(model)):
                if isinstance(value, Tensor):
                    sums += _row_sums(value)
                    hasher.update(f"{name} {value.dtype} {list(value.shape)};".encode())
                else:
                    hasher.update(f"{name} {value};".encode())
        for part in sums:  # only now does the host wait for the device
            hasher.update(part.cpu().numpy().tobytes())
    except Exception as error:  # such as a tensor with no data, or no memory for a chunk
        log.warning("kvtide cannot read the engine's parameters: %r", error)
        return None
    return hasher.digest() if sums else None


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor | float]]:
    seen = set[int]()
    for prefix, module in model.named_modules():
        # MLA may keep only what it derives from kv_b_proj.
        if _lacks_its_matrix(module) and not prefix.endswith("kv_b_proj"):
            raise ValueError(f"the kernel of {prefix} keeps its weights outside the parameters")
        others = (*module.named_buffers(recurse=False), *vars(module).items())
        derived = [(name, value) for name, value in others if DERIVED.fullmatch(name)]
        for name, value in sorted([*module.named_parameters(recurse=False), *derived], key=lambda item: item[0]):
            if isinstance(value, float):
                yield f"{prefix}.{name}", value
            elif isinstance(value, Tensor) and id(value) not in seen:
                seen.add(id(value))
                yield from _plain(f"{prefix}.{name}", value)


def _lacks_its_matrix(module: nn.Module) -> bool:
    if MATRIX_LAYERS.isdisjoint(kind.__name__ for kind in type(module).__mro__):
        return False
    tensors = (item for name, parameter in module.named_parameters() for item in _plain(name, parameter))
    return not any(MATRIX.search(name) and tensor.numel() for name, tensor in tensors)


def _plain(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A quantized tensor keeps its bytes in tensors of its own, and so does vLLM's SharedWeightParameter."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = {part: getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]}
    elif not (parts := getattr(tensor, "partitions", {})):
        yield name, tensor.as_subclass(Tensor)
    for part, inner in parts.items():
        yield from _plain(f"{name}.{part}", inner)


def _row_sums(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.is_meta:
        raise ValueError("a parameter has no data")
    # In the order of its memory, so that a transposed weight is not copied.
    data = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).reshape(-1)
    data = data.contiguous().view(torch.uint8)
    multipliers = _multipliers(data.device)
    size = CPU_CHUNK_BYTES if data.is_cpu else DEVICE_CHUNK_BYTES
    # One buffer for all chunks: on a CPU, a new one's page faults take longer than the arithmetic.
    products = multipliers.new_empty(-(-min(size, len(data)) // (4 * ROW_WORDS)), ROW_WORDS)
    for start in range(0, len(data), size):
        chunk = data[start : start + size]
        if (missing := -len(chunk) % (4 * ROW_WORDS)) or chunk.storage_offset() % 4:
            chunk = torch.cat([chunk, chunk.new_zeros(missing)])
        words = chunk.view(torch.int32).view(-1, ROW_WORDS)
        yield products[: len(words)].copy_(words).mul_(multipliers).sum(1)


@cache
def _multipliers(device: torch.device) -> Tensor:
    """Odd, so that no change of a single word cancels. They are part of every model key, so they must never change."""
    values = np.frombuffer(hashlib.shake_256(b"kvtide parameters").digest(8 * ROW_WORDS), "<i8") | 1
    return torch.from_numpy(values).to(device)
