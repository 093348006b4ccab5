"""The array types that the core passes around, and a few operations on them."""

import math
import mmap
from array import array
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Tokens = NDArray[np.uint32]
Blocks = NDArray[np.void]  # each item is the tokens of one block
AnyArray = TypeVar("AnyArray", bound=NDArray[Any])
Scalar = TypeVar("Scalar", bound=np.generic)

NO_INTS: Ints = np.empty(0, np.int64)


def spans(starts: Ints, counts: Ints) -> Ints:
    """The ranges `start .. start + count`, end to end."""
    shifts = (starts - counts.cumsum() + counts).repeat(counts)
    flat: Ints = np.arange(len(shifts)) + shifts
    return flat


def as_blocks(tokens: Tokens, block_size: int) -> Blocks:
    """A view whose items are whole blocks, which numpy gathers and turns into bytes far faster than rows."""
    return tokens.view(f"V{block_size * tokens.itemsize}")


def total(values: Ints) -> int:
    """Their sum. On the short arrays of one request, `ndarray.sum` spends most of its time in Python."""
    return int(np.add.reduce(values))


def appended(values: AnyArray, last: int) -> AnyArray:
    """As `np.append`, in a fraction of its time."""
    longer: Any = np.empty(len(values) + 1, values.dtype)
    longer[:-1], longer[-1] = values, last
    return longer  # type: ignore[no-any-return]


def widen(values: AnyArray, width: int) -> AnyArray:
    """A copy with zeros added along the last axis. They cost no memory until they are written."""
    wider: Any = np.zeros((*values.shape[:-1], width), values.dtype)
    wider[..., : values.shape[-1]] = values
    return wider  # type: ignore[no-any-return]


def untouched(shape: tuple[int, ...], dtype: type[Scalar]) -> NDArray[Scalar]:
    """Zeros that are committed a small page at a time. numpy's own would ask for huge pages, one for each row used."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), dtype).reshape(shape)


class Stack:
    """A stack of integers that moves them in bulk."""

    def __init__(self) -> None:
        self._items = array("q")

    def __len__(self) -> int:
        return len(self._items)

    def push(self, values: Ints) -> None:
        self._items.frombytes(values.tobytes())

    def pop(self, count: int) -> Ints:
        """The top `count` values, topmost first."""
        rest = len(self._items) - count
        top = self._items[rest:]
        del self._items[rest:]
        top.reverse()
        return np.frombuffer(top, np.int64)
