"""The part of a model key that comes from vLLM's settings and from the model's files."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from vllm import envs

from kvtide.core.pages.keys import Key, digest
from kvtide_service.connectors.files import configs_digest, weights_digest
from kvtide_service.connectors.identity import settings_digest

log = logging.getLogger("vllm.kvtide")  # vLLM shows only its own loggers' messages below a warning

# Any setting that is not at its default goes into the key, unless it is listed here. These leave the meaning of KV
# alone, or are covered already. So a setting that a later vLLM adds can cost sharing, but never a right answer.
IGNORED = {
    "": """parallel_config scheduler_config device_config offload_config aux_output_config engram_config kernel_config
        speculative_config watermark_config structured_outputs_config observability_config logging_config quant_config
        compilation_config profiler_config kv_transfer_config kv_events_config ec_transfer_config ec_manager_config
        ec_events_config reasoning_config instance_id optimization_level performance_mode weight_transfer_config
        watchdog_config shutdown_timeout model_share_config num_hash_lookahead_tokens""",
    "model_config": """model model_weights revision tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init
        trust_remote_code dtype seed hf_config hf_text_config hf_config_path hf_overrides hf_token config_format
        is_submodel_config word_embeddings_untied_by_checkpoint allowed_local_media_path allowed_media_domains
        max_model_len spec_target_max_model_len quantization allow_deprecated_quantization enforce_eager
        return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay disable_sliding_window
        disable_cascade_attn enable_prompt_embeds served_model_name generation_config override_generation_config
        enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
        enable_nccl_comm_suspend enable_cumem_allocator logits_processors io_processor_plugin renderer_num_workers
        pooler_config masked_token_ids checkpoint_prepare_on_startup""",
    "cache_config": """block_size user_specified_block_size kv_cache_layout prefix_match_unit gpu_memory_utilization
        cache_dtype is_attention_free num_gpu_blocks_override sliding_window enable_prefix_caching
        prefix_caching_hash_algo prefix_cache_retention_interval mamba_page_size_padded skip_page_size_padded
        mamba_block_size mamba_cache_mode enable_mamba_shared_prefix_checkpoint num_gpu_blocks num_cpu_blocks
        simple_cpu_offload_num_blocks effective_attention_block_size kv_cache_size_tokens kv_cache_max_concurrency
        hash_block_size cache_hit_alignment_tokens kv_sharing_fast_prefill kv_cache_memory_bytes
        kv_offloading_size kv_offloading_backend enable_extensible_kv_cache sibling_page_size_padded""",
    "load_config": """load_format download_dir safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size device use_tqdm_on_load pt_load_map_location release_weight_page_cache
        shuffle_safetensors_files peer_group_fetch peer_group_rdma_inflight peer_group_size peer_group_store
        peer_group_thp_dir peer_group_transport""",
    "attention_config": """backend backend_per_kind flash_attn_version flash_attn_max_num_splits_for_cuda_graph
        tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph use_trtllm_attention mla_prefill_backend
        trtllm_ragged_backend sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n
        flex_attn_q_block_size flex_attn_kv_block_size""",
    "mamba_config": "backend prefill_backend ssu_algorithm",
    "lora_config": """max_lora_rank max_loras fully_sharded_loras max_cpu_loras lora_dtype specialize_active_lora
        max_expert_lora_rank""",
    "multimodal_config": """language_model_only limit_per_prompt enable_mm_embeds mm_processor_kwargs video_pruning_rate
        mm_device_do_normalize mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_encoder_tp_mode
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_attn_backend skip_mm_profiling
        mm_tensor_ipc mm_ipc_gpu_memory_gb""",
}
# The same for vLLM's variables, by the words in their names. A word of the first kind outweighs one of the second.
KEYED_WORDS = re.compile(r"STATE_LAYOUT|SHUFFLE|QUANT|DTYPE|(FP|INT)\d+_(KV|CACHE)|KV(_CACHE)?_(FP|INT)\d")
IGNORED_WORDS = re.compile(
    r"""_(USE|ALLOW|ALLREDUCE|AOT|BUILD|COMPILE|CPU|CUDAGRAPH|CUDART|DBO|DEBUG|DEEPEP|DISABLE|DP|EC|ENGINE|GC|HAS|HOST
    |IMAGE|INDUCTOR|IP|KV_CACHE_LAYOUT|KV_EVENTS|LOG\w*|LORA|MAIN|MAX|MOONCAKE|MQ|NANS|NCCL|NIC|NIXL|P2P|PLUGINS|PORT
    |PROCESS|PROFIL\w+|RAY|RESPONSES|RUST|SKIP|TARGET|THRESHOLD|TIMEOUT|TOOL|TRACE|USAGE|WARMUP|WORKSPACE|XGRAMMAR)(_|$)""",
    re.VERBOSE,
)
OF_STATE = re.compile("mamba|ssm", re.IGNORECASE)  # settings that matter only to recurrent state
MEDIA_CONFIGS = "preprocessor_config.json", "hf_quant_config.json"


class Described(NamedTuple):
    files_key: Key | None  # of the files and the settings. None if the files do not tell what was loaded
    settings: Key  # the same without the weights, and without anything that saving them again would change


def describe(config: Any, stated_weights: str, started_s: float, has_state: bool) -> Described:
    """Return the digests of an engine's files and settings. vLLM began to load its weights after `started_s`."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    models = [config.model_config, *([draft] if draft else [])]
    sources = dict.fromkeys((model.model_weights or model.model, _revision(model)) for model in models)
    lora = config.lora_config
    parallel = config.parallel_config
    unusual = dict(_unusual_fields(config, "")) | dict(_unusual_variables())
    unusual = {name: value for name, value in unusual.items() if has_state or not OF_STATE.search(name)}
    if (prefix := _object_key_prefix(config)) is not None:
        unusual["aux_output_config.object_key_prefix"] = prefix
    if unusual:
        log.info("kvtide shares this engine's KV only with those that have the same %s", ", ".join(unusual))
    settings = settings_digest(
        version("vllm"),
        [_model_settings(model) for model in models],
        (config.cache_config.cache_dtype, config.cache_config.kv_sharing_fast_prefill, lora and lora.lora_dtype),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        *([sorted(unusual.items())] if unusual else []),
    )
    configs = (configs_digest(name, revision, *MEDIA_CONFIGS) for name, revision in sources)
    described = Described(None, digest(settings, *configs))
    other_files = config.load_config.load_format == "dummy" or any(name.startswith("load_config.") for name in unusual)
    if other_files and not stated_weights:
        return described
    weights = [weights_digest(name, revision, stated_weights, started_s) for name, revision in sources]
    return described._replace(files_key=digest(*filter(None, weights), settings)) if all(weights) else described


def given_salt(config: Any, request: Any) -> str:
    """Return the `cache_salt` that the request was sent with, which names its tenant and matches it to its lease."""
    if _object_key_prefix(config) is None:
        return request.cache_salt or ""
    from vllm.distributed.aux_output_connector.object_store import client_cache_salt

    return client_cache_salt(request.cache_salt) or ""


def _object_key_prefix(config: Any) -> str | None:
    """Return the prefix under which vLLM 0.36 writes routed experts as objects. It wraps every salt in that."""
    auxiliary = config.aux_output_config
    return getattr(auxiliary, "object_key_prefix", None) if auxiliary.enabled else None


def _revision(model: Any) -> str | None:
    """Return the commit that was loaded, since a branch in Hugging Face's cache can move meanwhile."""
    revision: str | None = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return revision


def _model_settings(model: Any) -> object:
    """Return the settings that change KV, with the config as overridden, and without its path."""
    config = sorted((str(name), value) for name, value in model.hf_config.to_dict().items() if name != "_name_or_path")
    media = model.multimodal_config
    pixels = media and (media.mm_processor_kwargs, media.video_pruning_rate)
    return config, model.dtype, model.quantization, model.disable_sliding_window, pixels


def _unusual_fields(section: Any, name: str) -> Iterator[tuple[str, object]]:
    ignored = IGNORED.get(name, "").split()
    for field in dataclasses.fields(section):
        if field.name in ignored or field.name.startswith("_"):
            continue
        value = getattr(section, field.name, None)
        if dataclasses.is_dataclass(value):
            yield from _unusual_fields(value, field.name)
        elif value != _default(field):
            yield f"{name}.{field.name}", sorted(value) if isinstance(value, set | frozenset) else value


def _default(field: Any) -> object:
    if hasattr(field.default, "get_default"):  # pydantic's Field
        return field.default.get_default(call_default_factory=True)
    if callable(field.default_factory):
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _unusual_variables() -> Iterator[tuple[str, object]]:
    for name, value in envs.compile_factors().items():
        is_set = name.startswith("VLLM_") and name in os.environ
        if is_set and (KEYED_WORDS.search(name) or not IGNORED_WORDS.search(name)):
            yield name, value
