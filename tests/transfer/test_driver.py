"""The driver calls, against a stand-in library that is compiled with NVIDIA's own header."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import triton

from kvtide.transfer.cuda import Driver

STREAM = 0x7F00_0000_1234  # wider than an int, as real handles are

LIBRARY = r"""
#include <string.h>
#include <cuda.h>
#define CONTEXT ((CUcontext)0x7F0000005678)
#define NEED(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
int depth, registered, calls;
CUresult cuGetErrorName(CUresult status, const char **name) { *name = "CUDA_ERROR_INVALID_VALUE"; return 0; }
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index + 10; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice d) { NEED(d == 11); *context = CONTEXT; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { NEED(context == CONTEXT); depth++; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { depth--; return 0; }
CUresult cuMemHostUnregister(void *address) { NEED(depth); registered--; return 0; }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    NEED(depth && size == 1ul << 33 && flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    registered++;
    return 0;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *address, unsigned flags) {
    NEED(depth && address);
    *mapped = (CUdeviceptr)address + 4096;
    return 0;
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEED(depth && stream == (CUstream)0x7F0000001234);
    memcpy((void *)to, (void *)from, size);
    calls++;
    return 0;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return cuMemcpyAsync(to, (CUdeviceptr)from, size, stream);
}
#define BATCH CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t n, CUmemcpyAttributes *how, size_t *at, size_t k
#if RELEASE >= 12080
static CUresult batch(BATCH, CUstream stream) {
    CUmemcpyAttributes plain = {CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    NEED(k == 1 && at[0] == 0 && !memcmp(how, &plain, sizeof plain));
    for (size_t i = 0; i < n; i++) NEED(!cuMemcpyAsync(to[i], from[i], sizes[i], stream));
    calls = 1;
    return 0;
}
CUresult old(BATCH, size_t *failed, CUstream stream) __asm__("cuMemcpyBatchAsync");
CUresult old(BATCH, size_t *failed, CUstream stream) {
    *failed = -1;
    return batch(to, from, sizes, n, how, at, k, stream);
}
#endif
#if RELEASE >= 13000
CUresult cuMemcpyBatchAsync_v2(BATCH, CUstream stream) { return batch(to, from, sizes, n, how, at, k, stream); }
#endif
"""


def build(folder, release):
    headers, path = Path(triton.__file__).parent / "backends/nvidia/include", str(folder / "libstandin.so")
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", f"-DRELEASE={release}", "-xc", "-", "-o", path]
    subprocess.run(command, input=LIBRARY.encode(), check=True)
    return Driver(1, path), lambda name: ctypes.c_int.in_dll(ctypes.CDLL(path), name).value


@pytest.mark.parametrize(("release", "calls"), [(12060, 2), (12080, 1), (13000, 1)])
def test_a_batch_is_copied_on_every_release_of_the_driver(tmp_path, release, calls):
    driver, counter = build(tmp_path, release)
    data = np.arange(8, dtype=np.uint8)
    driver.copy(data.ctypes.data + np.array([0, 3]), data.ctypes.data + np.array([6, 5]), np.array([2, 1]), STREAM)
    assert data.tolist() == [6, 7, 2, 5, 4, 5, 6, 7]
    assert (counter("calls"), counter("depth")) == (calls, 0)


def test_an_upload_writes_its_bytes_zeros_included(tmp_path):
    (driver, _), data = build(tmp_path, 13000), np.full(4, 9, np.uint8)
    driver.upload(data.ctypes.data, bytes([1, 0, 2]), STREAM)
    assert data.tolist() == [1, 0, 2, 9]


def test_a_range_is_registered_with_its_device_address_or_not_at_all(tmp_path):
    driver, counter = build(tmp_path, 13000)
    assert driver.register(1 << 46, 1 << 33) == (1 << 46) + 4096
    with pytest.raises(RuntimeError, match="cuMemHostGetDevicePointer_v2 failed with CUDA_ERROR_INVALID_VALUE"):
        driver.register(0, 1 << 33)
    driver.unregister(1 << 46)
    assert (counter("registered"), counter("depth")) == (0, 0)
