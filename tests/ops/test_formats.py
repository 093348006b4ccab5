import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants

from kvtide.layout.groups import vector_bytes
from kvtide.ops.formats import FORMATS, fp8_scale

GGML = {"q8_0": GGMLQuantizationType.Q8_0, "q4_0": GGMLQuantizationType.Q4_0}
DEVICES = ["cpu"]
if torch.cuda.is_available():
    DEVICES.append(pytest.param("cuda", marks=pytest.mark.gpu))


def awkward_runs():
    halves = np.arange(31) - 15.5
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    runs = [
        [0.0] * 32,
        [-0.0] * 32,
        [3.0] * 32,
        [-3.0] * 32,
        [5.0, -5.0] * 16,  # the largest magnitude has both signs: the first one sets q4_0's scale
        [-5.0, 5.0] * 16,
        [127.0, *halves],  # a step of 1, so every code is a tie
        [-8.0, *halves.clip(-7.5, 7.5)],
        [127.0, below_half, -below_half] + [0.0] * 29,
        [1e-9] * 31 + [-2e-9],  # the step underflows in fp16
        [60000.0] + [1e-3] * 31,
    ]
    return np.array(runs, np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GGML)
def test_bytes_and_decoded_values_equal_ggufs(name, device):
    rng = np.random.default_rng(0)
    scattered = rng.standard_normal((4000, 96)) * 10.0 ** rng.uniform(-7, 4, (4000, 1))
    coarse = torch.from_numpy(scattered).bfloat16().float().numpy()  # full of ties
    for values in awkward_runs(), scattered.astype(np.float32), coarse:
        expected = quants.quantize(values, GGML[name])
        stored = FORMATS[name].encode(torch.from_numpy(values).to(device))
        np.testing.assert_array_equal(stored.cpu(), expected)
        np.testing.assert_array_equal(FORMATS[name].decode(stored).cpu(), quants.dequantize(expected, GGML[name]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_vector_takes_the_bytes_that_the_layout_counts(name):
    stored = FORMATS[name].encode(torch.ones(5, 64, 3).transpose(1, 2))
    assert stored.dtype == FORMATS[name].storage
    assert stored.nbytes == 15 * vector_bytes(name, 64)


@pytest.mark.parametrize("name", ["fp16", "fp8", "q8_0", "q4_0"])
def test_overflow_saturates(name):
    values = torch.tensor([[1e30, -1e30, torch.inf, -torch.inf] * 8, [1e-42, 0.0] * 16])
    huge, tiny = FORMATS[name].decode(FORMATS[name].encode(values)).float()
    assert huge.isfinite().all()
    assert (huge * values[0].sign() >= 448).all()
    assert (tiny == 0).all()


@pytest.mark.parametrize("largest", [1e-4, 1.0, 56.0, 3e4])
def test_an_fp8_scale_leaves_headroom_and_no_more(largest):
    assert 448 / 16 <= largest / fp8_scale(largest) <= 448 / 8
