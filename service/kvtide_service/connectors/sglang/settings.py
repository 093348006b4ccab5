"""The parts of a model key that come from SGLang's settings and files."""

import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from sglang.srt.runtime_context import get_lora, get_model, get_serving, get_spec
from torch import Tensor

from kvtide.core.pages.keys import Key, digest
from kvtide.core.protocol.connector import ModelInfo
from kvtide_service.connectors.files import weights_digest
from kvtide_service.connectors.identity import Identity, private_key, settings_digest
from kvtide_service.connectors.sglang.internals import given_settings
from kvtide_service.tokenizer_digest import absolute_model, tokenizer_digest

# Settings that need no part of their own in a key: it covers them otherwise, or they change KV only by rounding, as the
# batch does. Any other that is given is a part, so one that a later SGLang adds costs hits and never gives a wrong one.
HARMLESS = re.compile(
    r"""(device|disagg|observability|schedule|serving|spec|exec\.(graph|overlap|deterministic))\.\w+
    | model\.(model_path|revision|dtype|kv_cache_dtype|quantization(_param_path)?|json_model_override_args
        | context_length|load_format|trust_remote_code|download_dir|model_checksum|delete_ckpt_after_loading
        | startup_weight_load_mode|(remote_instance_)?weight_loader_\w+|weight_cache_\w+|engine_info_bootstrap_port
        | modelexpress_config|checkpoint_engine_\w+|modelopt_(checkpoint_save|export)_path|custom_weight_loader
        | disable_normalize_embedding)
    | parallel\.((tp|pp|dp|ep|attn_dp|attn_cp|moe_dp|moe_dense_tp|shared_experts_tp|lm_head_vp|max_ep|(\w+_)?dwdp)_size
        | \w+_port|dist_\w+|nnodes|node_rank|pp_max_micro_batch_size|pp_async_batch_depth|load_balance_method
        | enable_dp_\w+|enable_p2p_check|enable_tp_lm_head\w+|\w*attn_tp\w*|\w*layernorm_sp\w*|ep_join_\w+|elastic_\w+)
    | memory\.(enable_hierarchical_cache|enable_session_radix_cache|_?radix_\w+|disable_radix_cache
        | hicache_(ratio|size|host_memory_\w+|write_policy|io_backend|mem_layout|storage_(backend|prefetch)\w*))
    | lora\.(enable_lora\w*|lora_(paths|backend|eviction_policy|strict_loading|drain_\w+|target_modules)|max_\w+
        | device_lora_eviction_policy)
    | mm\.(\w+_worker_num|mm_attention_backend|mm_feature_transport|mm_enable_dp_encoder|\w+_cache\w*|\w*media_\w+
        | enable_broadcast_\w+|limit_mm_data_per_request|(en|dis)able_multimodal)
    | exec\.features\.(\w*watermark\w*|\w*hidden_state\w*|enable_return_\w+|enable_memory_saver|\w+_cpu_backup
        | enable_(custom_logit_processor|fp32_lm_head|tf32_matmul|prefill_weight_versions)|sampling_\w+|\w+_disk_cache)
    | exec\.kernel\.(\w+_backend|\w*flashinfer_\w+|triton_attention_\w+|enable_(lean_attention|fused_qk_norm_rope))
    | exec\.comm\.(\w*all_?reduce\w*|\w*nccl\w*|\w*symm_mem|enable_mscclpp|\w+_nvtx_marker|boundary_reduction)
    | exec\.moe\.(_?moe_\w+_backend\w*|deepep_(mode|v2_mode|config)|fuseep_mode|ep_\w+|\w*eplb\w*|expert_\w+
        | \w*elastic_\w+|init_expert_location|mooncake_ib_device|enable_waterfill|\w+_experts_fusion|\w+_all_reduce)
    | exec\.offload\.\w*offload_\w+
    | exec\.mamba\.\w+  # a model with recurrent state is refused
    """,
    re.VERBOSE,
)
# Variables of the environment that change the order of a page's bytes, or the layers in it.
LAYOUT_VARIABLE = re.compile(r"SGLANG_(\w*KV_(CACHE_)?(LAYOUT|FORMAT)|USE_HND_KVCACHE|PP_LAYER_PARTITION)")
NOT_FROM_FILES = ("dummy", "remote", "remote_instance", "ipc_cache")  # load formats
PROVENANCE = ("_name_or_path", "transformers_version")  # fields of a config that say only where it came from


class KeyParts:
    """What this worker's pages depend on, apart from the parameters in memory."""

    def __init__(self, config: Any, layout: str, page: Tensor) -> None:
        """`config` is HiCache's storage config, and `page` one of its host pool."""
        model = get_model()
        self._name = config.model_name
        self._started_s = psutil.Process().create_time()
        replicated = config.is_mla_model and getattr(config, "is_rank_replicated", True)  # from 1.0
        heads = () if replicated else (config.tp_rank, config.tp_size)
        # Their order is part of the keys of the pages on users' disks.
        self._fixed = (
            *(layout, page.shape, page.dtype),
            *(model.dtype, model.kv_cache_dtype, model.quantization, model.quantization_param_path),
            *(model.json_model_override_args, model.context_length),
            # SGLang's hashes know an adapter that is loaded at the start only by its name and path.
            [(self._files(adapter.lora_path) or private_key()).hex() for adapter in get_lora().lora_paths or ()],
            *(heads, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
        )
        given = [setting for setting in given_settings() if not HARMLESS.fullmatch(setting[0])]
        variables = [variable for variable in os.environ.items() if LAYOUT_VARIABLE.fullmatch(variable[0])]
        self._given = sorted(given + variables, key=lambda setting: setting[0])

    def files_key(self, stated: str, starting: bool) -> Key | None:
        """Return the model key from the weights' files, or None if SGLang may have loaded other weights."""
        model, spec = get_model(), get_spec()
        from_files = starting and model.load_format not in NOT_FROM_FILES and model.weight_cache_mode == "off"
        if model.load_format == "dummy" or not (from_files or stated):
            return None
        weights = weights_digest(model.model_path, model.revision, stated, self._started_s)
        others = []
        if spec.speculative_draft_model_path not in (None, model.model_path):  # a page has the draft's layers too
            others.append(self._files(spec.speculative_draft_model_path, spec.speculative_draft_model_revision))
        if model.quantization_param_path:
            others.append(digest(Path(model.quantization_param_path).read_bytes()))
        if weights is None or None in others:
            return None
        settings = settings_digest(version("sglang"), self._name, *self._fixed, *self._given)
        return digest(b"sglang", weights, settings, *filter(None, others))

    def identity(self, configs: list[dict[str, Any]], files_key: Key | None, parameters: Key | None) -> Identity:
        """Return an identity without the model's path or name, so a replica started from updated files matches."""
        format_tags = (self._name or "").removeprefix(get_serving().served_model_name or "")
        parts = [_without_provenance(config) for config in configs], format_tags, *self._fixed, *self._given
        return Identity(settings_digest("sglang", version("sglang"), *parts), files_key, parameters)

    def _files(self, name: str, revision: str | None = None) -> Key | None:
        return weights_digest(name, revision, "", self._started_s)


def served_name() -> str:
    return str(get_serving().served_model_name or get_model().model_path)


def with_tokenizer(served: ModelInfo) -> ModelInfo:
    serving = get_serving()
    tokenizer = b"" if serving.skip_tokenizer_init else tokenizer_digest(serving.tokenizer_path, get_model().revision)
    return served._replace(
        tokenizer=tokenizer,
        tokenizer_source=absolute_model(serving.tokenizer_path) if tokenizer else "",
        engine=f"sglang {version('sglang')}",
    )


def _without_provenance(config: object) -> object:
    if not isinstance(config, dict):
        return config
    return sorted((str(name), _without_provenance(value)) for name, value in config.items() if name not in PROVENANCE)
