"""How a head's vector is stored. q8_0 and q4_0 are ggml's formats, byte for byte."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.layout.groups import RUN_BYTES, RUN_ELEMENTS, KVDtype

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
FP16_MAX = torch.finfo(torch.float16).max

# Later values may be this many times larger than those seen in calibration before they saturate.
FP8_HEADROOM = 8


class Format(NamedTuple):
    """`encode` takes floats [..., head_dim] to `storage` [..., width]; `decode` goes back to some float type."""

    storage: torch.dtype
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    scaled: bool = False  # values are divided by their layer's scale first


def fp8_scale(largest: float) -> float:
    """Return the scale for a layer whose values reach `largest`. It is a power of two, so it adds no rounding."""
    return math.ldexp(1.0, math.frexp(largest * FP8_HEADROOM / FP8_MAX)[1])


def _encode_fp16(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float16 else values.float().clamp(-FP16_MAX, FP16_MAX).half()


def _encode_fp8(values: Tensor) -> Tensor:
    # e4m3 has no infinity, and an unclamped cast overflows into NaN.
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def _decode_fp8(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float()


def _runs(values: Tensor, most_steps: int) -> Tensor:
    """Return the values as fp32 [..., runs, 32], clamped so that no run's fp16 step overflows. ggml does not clamp."""
    limit = FP16_MAX * most_steps
    return torch.unflatten(values.float().clamp(-limit, limit), -1, (-1, RUN_ELEMENTS))


def _inverse(step: Tensor) -> Tensor:
    return step.reciprocal().nan_to_num(posinf=0.0, neginf=0.0)


def _join(step: Tensor, codes: Tensor) -> Tensor:
    step_bytes = step.to(torch.float16, memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.cat((step_bytes, codes), -1).flatten(-2)


def _split(stored: Tensor, run_bytes: int) -> tuple[Tensor, Tensor]:
    runs = torch.unflatten(stored, -1, (-1, run_bytes))
    return runs.view(torch.float16)[..., :1].float(), runs[..., 2:]


def _encode_q8_0(values: Tensor) -> Tensor:
    runs = _runs(values, 127)
    largest = runs.abs().amax(-1, keepdim=True)
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    step = largest / torch.full_like(largest, 127)
    scaled = runs * _inverse(step)
    # Halves round away from zero. Adding 0.5 first would also round up the float just below a half.
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()
    return _join(step, codes.to(torch.int8).view(torch.uint8))


def _decode_q8_0(stored: Tensor) -> Tensor:
    step, codes = _split(stored, RUN_BYTES["q8_0"])
    return (codes.view(torch.int8) * step).flatten(-2)


def _encode_q4_0(values: Tensor) -> Tensor:
    runs = _runs(values, 8)
    step = runs.gather(-1, runs.abs().argmax(-1, keepdim=True)) / -8
    low, high = (runs * _inverse(step) + 8.5).clamp(0, 15).to(torch.uint8).chunk(2, -1)
    return _join(step, low | (high << 4))


def _decode_q4_0(stored: Tensor) -> Tensor:
    step, codes = _split(stored, RUN_BYTES["q4_0"])
    return ((torch.cat((codes & 15, codes >> 4), -1).view(torch.int8) - 8) * step).flatten(-2)


def _unchanged(stored: Tensor) -> Tensor:
    return stored


FORMATS: dict[KVDtype, Format] = {
    "fp32": Format(torch.float32, Tensor.float, _unchanged),
    "fp16": Format(torch.float16, _encode_fp16, _unchanged),
    "bf16": Format(torch.bfloat16, Tensor.bfloat16, _unchanged),
    "fp8": Format(torch.uint8, _encode_fp8, _decode_fp8, scaled=True),
    "q8_0": Format(torch.uint8, _encode_q8_0, _decode_q8_0),
    "q4_0": Format(torch.uint8, _encode_q4_0, _decode_q4_0),
}
