import pytest
import torch

from kvtide.errors import InputError
from kvtide.layout.groups import Group, Layout
from kvtide.memory.pool import Pool, free_device_bytes

LAYOUT = Layout(
    groups=(Group("full", (0, 1), 2, 8), Group("mla", (2,), 1, 9)),
    block_size=4,
    kv_dtype="bf16",
    max_seq_len=64,
    vocab_size=100,
)


@pytest.mark.parametrize(("group", "page_bytes", "pages"), [(0, 512, 9), (1, 72, 69)])
def test_a_page_is_its_own_range_of_the_shared_bytes(group, page_bytes, pages):
    pool = Pool(LAYOUT, 5000, "cpu")
    assert pool.pages(group).shape == (pages, 1, page_bytes)
    pool.pages(group)[3] = 7
    assert pool.bytes.nonzero().flatten().tolist() == list(range(3 * page_bytes, 4 * page_bytes))


def test_a_pool_smaller_than_a_page_has_no_pages():
    assert Pool(LAYOUT, 100, "cpu").pages(0).shape == (0, 1, 512)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pool_that_cannot_be_allocated_is_refused_in_one_line_with_its_size(device):
    with pytest.raises(InputError, match=f"{2**60:,} bytes") as refusal:
        Pool(LAYOUT, 2**60, device)
    assert "\n" not in str(refusal.value)


@pytest.mark.gpu
def test_memory_that_torch_only_caches_counts_as_free():
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    while_held = free_device_bytes("cuda")
    del held
    assert free_device_bytes("cuda") > while_held + (1 << 29)
