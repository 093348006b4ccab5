"""The array types that the core passes around, and a few operations on them."""

import math
import mmap
from array import array
from functools import cache
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Tokens = NDArray[np.uint32]
Blocks = NDArray[np.void]  # each item is the tokens of one block
Count = TypeVar("Count", int, Ints)
AnyArray = TypeVar("AnyArray", bound=NDArray[Any])
Scalar = TypeVar("Scalar", bound=np.generic)

NO_INTS: Ints = np.empty(0, np.int64)
_INT64 = np.dtype(np.int64)
_ONE = np.int64(1).tobytes()
_MAP_NORESERVE = 0x4000  # or Linux refuses a mapping that is larger than its memory. Python names it from 3.13


def spans(starts: Ints, counts: Ints) -> Ints:
    """Return the ranges `start .. start + count`, end to end."""
    shifts = (starts - counts.cumsum() + counts).repeat(counts)
    flat: Ints = np.arange(len(shifts)) + shifts
    return flat


def all_ones(counts: Ints) -> bool:
    """Return whether every count is 1, as in a decode step. Comparing bytes is faster than any numpy call."""
    return counts.tobytes() == _ONE * len(counts)


def all_true(flags: Flags) -> bool:
    """As `flags.all()`, in a tenth of its time."""
    return 0 not in flags.tobytes()


def any_true(values: NDArray[Any]) -> bool:
    """As `values.any()`, in a tenth of its time."""
    return values.tobytes() != bytes(values.nbytes)


def nonzero(values: Ints) -> Ints:
    """Return a copy without the zeros: of page ids, those that are not ABSENT."""
    return values[values.nonzero()]


def as_blocks(tokens: Tokens, block_size: int) -> Blocks:
    """Return a view whose items are whole blocks, which numpy gathers and turns into bytes far faster than rows."""
    return tokens.view(_void(block_size * tokens.itemsize))


@cache
def _void(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size_bytes))


def total(values: Ints) -> int:
    """Return the sum. In a small batch, numpy takes longer to set it up than Python to do it."""
    return sum(values.tolist()) if len(values) < 32 else int(np.add.reduce(values))


def joined(parts: list[Ints]) -> Ints:
    """Concatenate any number of arrays. A single one is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate([NO_INTS, *parts])


def appended(values: AnyArray, last: int) -> AnyArray:
    """As `np.append`, in a fraction of its time."""
    longer: Any = np.empty(len(values) + 1, values.dtype)
    longer[:-1] = values
    longer[-1] = last
    return longer  # type: ignore[no-any-return]


def widen(values: AnyArray, width: int) -> AnyArray:
    """Return a copy with zeros added along the last axis. They cost no memory until they are written."""
    wider: Any = np.zeros((*values.shape[:-1], width), values.dtype)
    wider[..., : values.shape[-1]] = values
    return wider  # type: ignore[no-any-return]


def untouched(shape: tuple[int, ...], dtype: type[Scalar]) -> NDArray[Scalar]:
    """Return zeros that are committed a small page at a time. numpy's own would take a huge page for each row used."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype).reshape(shape)


class Stack(array):  # type: ignore[type-arg]  # `array[int]` needs Python 3.12
    """A stack of integers that moves them in bulk."""

    def __new__(cls) -> Self:
        return cast(Self, super().__new__(cls, "q"))

    def push(self, values: Ints) -> None:
        self.frombytes(values.tobytes())

    def take(self, count: int) -> Ints:
        """Remove and return the top `count` values, topmost first."""
        top = self[: -count - 1 : -1]
        del self[len(self) - count :]
        return np.frombuffer(top, _INT64)
