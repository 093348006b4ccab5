"""A whole SGLang server on a CPU, without its kernels. The arguments are SGLang's own."""

import multiprocessing
import os
import sys
from unittest.mock import MagicMock

import torch
from sglang_stand_ins import stand_in

# SGLang counts what other processes allocate while it starts as its weights. --max-total-tokens keeps its pool small.
ON_A_CPU = (
    "--device cpu --attention-backend torch_native --dtype float32 --disable-overlap-schedule --grammar-backend none "
    "--skip-server-warmup --mem-fraction-static .9 --hicache-io-backend direct --hicache-mem-layout layer_first"
)


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].view(-1, *target.shape[1:])


def nothing(*_, **__):
    pass


def main():
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", TORCHDYNAMO_DISABLE="1")
    stand_in()
    for module in ("soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess"):  # for audio and images
        sys.modules.setdefault(module, MagicMock())

    from sglang.launch_server import run_server
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.mem_cache.pool_host import common, mha
    from sglang.srt.server_args import prepare_server_args

    mha.transfer_kv_direct = copy_rows
    common._cuda_host_register = nothing
    bootstrap._bind_threads_if_cpu = nothing  # it wants a NUMA node for each worker
    parallel_state.is_shm_available = nothing  # so that workers talk through gloo
    torch.ops.sgl_kernel.init_cpu_threads_env = torch.ops.sgl_kernel.initialize = nothing
    # Its workers are forked, so that they have these stand-ins and need not import everything again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = nothing
    run_server(prepare_server_args([*ON_A_CPU.split(), *sys.argv[1:]]))


if __name__ == "__main__":
    main()
