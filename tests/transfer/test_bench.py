import pytest

from kvtide.errors import InputError
from kvtide.transfer.bench import SHAPES, bench_transfer
from kvtide.transfer.cpu import CpuCopier


@pytest.mark.parametrize(("device", "size"), [("cpu", 1 << 20), pytest.param("cuda", 128 << 20, marks=pytest.mark.gpu)])
def test_every_shape_gets_a_row(device, size):
    rows = list(bench_transfer(device, size))
    assert len({row.case for row in rows}) == len(SHAPES)
    assert all(rate > 0 for row in rows for rate in row[1:])


def test_a_mover_that_skips_a_block_gets_no_figure(monkeypatch):
    start = CpuCopier.start

    def skip_one(copier, copy, after):
        parts = tuple(part._replace(pages=part.pages[1:], offsets=part.offsets[1:]) for part in copy.parts)
        return start(copier, copy._replace(parts=parts), after)

    monkeypatch.setattr(CpuCopier, "start", skip_one)
    with pytest.raises(RuntimeError, match="round trip changed"):
        next(bench_transfer("cpu", 1 << 20))


@pytest.mark.parametrize(
    ("device", "size", "flag"), [("tpu", 1, "--device"), ("cpu", 0, "--size"), ("cpu", 2**60, "--size")]
)
def test_an_unusable_setting_is_refused_by_name(device, size, flag):
    with pytest.raises(InputError, match=flag):
        next(bench_transfer(device, size))
