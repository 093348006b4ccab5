"""From --vllm-args and kvtide's settings to vLLM's config."""

import shlex
from argparse import Namespace
from typing import Any, NoReturn

import torch.distributed as dist
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvtide.errors import InputError, first_line
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model
from kvtide_service.vllm_engine.layout import USE_CONNECTOR

# What the model runner acts on by itself. Any other argument is refused: it would be ignored, since vLLM's scheduler
# and front end do not run, or it would need something that kvtide does not send.
PASSED = """
    additional_config allow_deprecated_quantization async_scheduling attention_backend attention_config code_revision
    compilation_config cpu_offload_gb cpu_offload_params cudagraph_capture_sizes download_dir enable_flashinfer_autotune
    enable_layerwise_nvtx_tracing enforce_eager fail_on_environ_validation hf_overrides ignore_patterns ir_op_priority
    jit_monitor_mode jit_monitor_verbose kernel_config linear_backend load_format logprobs_mode
    max_cudagraph_capture_size model_class_overrides model_impl model_loader_extra_config moe_backend monokernel
    offload_backend offload_group_size offload_num_in_group offload_params offload_prefetch_step optimization_level
    performance_mode pt_load_map_location quantization quantization_config release_weight_page_cache
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads shuffle_safetensors_files
    trust_remote_code use_fp64_gumbel worker_cls
""".split()  # noqa: SIM905
PASSED_IN_GROUP = [
    "all2all_backend",
    "disable_nccl_for_dp_synchronization",
    "enable_ep_weight_filter",
    "expert_placement_strategy",
]
# vLLM's arguments that kvtide sets, and its own setting for each.
OWN_SETTINGS = {
    "model": "--model",
    "revision": "--model, with a folder that holds that revision",
    "hf_token": "the variable HF_TOKEN",
    "dtype": "--dtype",
    "kv_cache_dtype": "--kv-dtype",
    "block_size": "--block-size",
    "max_model_len": "--max-seq-len",
    "max_num_seqs": "--max-batch-size",
    "max_num_batched_tokens": "--max-prefill-tokens",
    "gpu_memory_utilization": "--device-fraction",
    "kv_cache_memory_bytes": "--device-size",
    "num_gpu_blocks_override": "--device-tokens",
    "enable_prefix_caching": "--prefix-reuse or --no-prefix-reuse",
    "kv_offloading_size": "--host-size",
    "kv_events_config": "--events-listen",
    "data_parallel_size": "--ranks",
    "enable_expert_parallel": "--expert-parallel",
    "seed": "each request's seed",
}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_ABSENT = object()


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_arguments(text: str, own: dict[str, object]) -> Any:
    """Return vLLM's `EngineArgs` for a command line and kvtide's own values. Refuses what cannot apply."""
    parser = EngineArgs.add_cli_args(_Parser(add_help=False))
    words = shlex.split(text)
    try:
        given = parser.parse_args(words)
    except (OSError, ValueError) as error:
        raise InputError(f"vLLM cannot read --vllm-args: {first_line(error)}.") from None
    # argparse leaves alone what the namespace has, so this also shows an argument that is given its default.
    stated = parser.parse_args(words, Namespace(**dict.fromkeys(OWN_SETTINGS, _ABSENT)))
    for name, setting in OWN_SETTINGS.items():
        if getattr(stated, name) is not _ABSENT:
            raise InputError(f"--vllm-args cannot have {_flag(name)}, which kvtide decides. Use {setting}.")
    for name, default in vars(parser.parse_args([])).items():
        if name in PASSED or getattr(given, name) == default:
            continue
        if name not in PASSED_IN_GROUP:
            raise InputError(
                f"--vllm-args has {_flag(name)}, which --engine vllm cannot apply. Leave it out. Or: {USE_CONNECTOR}"
            )
        if not own.get("enable_expert_parallel"):
            raise InputError(f"--vllm-args has {_flag(name)}, which needs --expert-parallel.")
    if not given.logprobs_mode.endswith("_logprobs"):
        raise InputError("--logprobs-mode in --vllm-args must be raw_logprobs or processed_logprobs.")
    vars(given).update(own)
    return EngineArgs.from_cli_args(given)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def own_arguments(settings: Settings, model: Model, cache_bytes: int | None) -> dict[str, object]:
    """Return the arguments that follow from kvtide's settings. Without `cache_bytes`, vLLM measures what is free."""
    layout = model.layout
    return {
        "model": settings.model,
        "dtype": DTYPES[model.dtype],
        "kv_cache_dtype": "fp8" if layout.kv_dtype == "fp8" else "auto",
        "block_size": layout.block_size,
        "max_model_len": layout.max_seq_len,
        "max_num_seqs": settings.max_batch_size,
        "max_num_batched_tokens": settings.max_prefill_tokens + settings.max_batch_size,
        "kv_cache_memory_bytes": cache_bytes,
        # With a size, vLLM only checks that this share is free, and other ranks may be on the same GPU.
        "gpu_memory_utilization": 0.01 if cache_bytes else settings.device_fraction,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": False,
        "disable_hybrid_kv_cache_manager": True,  # one block table for all layers
        "distributed_executor_backend": "uni",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "use_tqdm_on_load": False,
    } | (_group_arguments() if settings.expert_parallel else {})


def _group_arguments() -> dict[str, object]:
    """The ranks are torch's default process group already, so vLLM opens no rendezvous of its own."""
    return {
        "enable_expert_parallel": True,
        "data_parallel_size": dist.get_world_size(),
        "data_parallel_rank": dist.get_rank(),
    }
