import numpy as np
import pytest

from kvtide.core.pages.pool import Freed, Moved
from kvtide.memory.moves import apply_moves


@pytest.mark.parametrize("size", [64, 4 << 20])
def test_moves_happen_in_order_whether_or_not_threads_share_them(size):
    memory, low, high = np.arange(10, dtype=np.uint8).repeat(size), np.arange(5) * size, np.arange(5, 10) * size
    apply_moves(memory, [Moved(size, high, low[::-1]), Freed(size, high), Moved(size, low[:2], high[:2])])
    assert np.array_equal(memory, np.array([9, 8, 7, 6, 5, 9, 8, 7, 8, 9], np.uint8).repeat(size))
