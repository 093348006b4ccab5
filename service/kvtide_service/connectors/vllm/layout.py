"""From vLLM's groups and shards to kvtide's layout, and the key of its model."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from kvtide.core.connected import MAX_GROUPS, Paging, Served
from kvtide.core.footprint import UNBOUNDED
from kvtide.core.keys import Key, digest
from kvtide.errors import InputError
from kvtide.layout.groups import Kind
from kvtide_service.connectors.files import weights_digest
from kvtide_service.connectors.identity import private_key, settings_digest
from kvtide_service.connectors.vllm.messages import Lane, Shard

# By the exact type of a group's manager: their subclasses keep or rewrite pages by rules of their own.
KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "state",
}


class Track(NamedTuple):
    """One of vLLM's blocks for each of kvtide's, which is as long as the longest group's.

    For block n it is number `n * per_block + part` of its group.
    """

    group: int
    per_block: int
    part: int
    kind: Kind
    window: int | None


class Plan(NamedTuple):
    served: Served
    tracks: list[Track]
    lanes: tuple[Lane, ...]
    pool_bytes: int


def plan_of(config: Any, cache: Any, managers: Sequence[Any], shards: list[Shard], stated_weights: str) -> Plan:
    if problem := _problem(config, cache, managers):
        raise InputError(f"kvtide's connector cannot serve {problem}.")
    block_size, tracks = math.lcm(*(manager.block_size for manager in managers)), []
    for group, manager in enumerate(managers):
        kind, per_block = KINDS[type(manager).__name__], block_size // manager.block_size
        parts = range(per_block - 1 if kind == "state" else 0, per_block)
        tracks += [Track(group, per_block, part, kind, _window(kind, manager)) for part in parts]

    stacks = dict(sorted((shard.place, shard.stacks) for shard in shards))
    lanes = tuple(
        Lane(number, place, nth)
        for number, track in enumerate(tracks)
        for place in stacks
        for nth, stack in enumerate(stacks[place])
        if stack.group == track.group
    )
    if len(lanes) > MAX_GROUPS:
        raise InputError(
            f"a block of this model lies in {len(lanes)} pieces, and kvtide's connector takes up to {MAX_GROUPS}. "
            "Use fewer shards."
        )
    model, every = config.model_config, [stack for some in stacks.values() for stack in some]
    paging = Paging(
        tuple((*tracks[lane.track][3:], stacks[lane.place][lane.stack].page_bytes) for lane in lanes),
        block_size,
        "bf16" if any(stack.bf16 for stack in every) else "fp16",
        model.max_model_len,
        model.get_vocab_size(),
    )
    key = digest(b"vllm", _model_key(config, stated_weights), settings_digest(paging, list(stacks.items())))
    # Any block of the pool can serve any group. One of them is vLLM's stand-in for no block.
    block_bytes = max(sum(stack.page_bytes for stack in every if stack.group == track.group) for track in tracks)
    served = Served(model.served_model_name, key, paging, shards[0].device)
    return Plan(served, tracks, lanes, (cache.num_blocks - 1) * block_bytes)


def _problem(config: Any, cache: Any, managers: Sequence[Any]) -> str | None:
    parallel, caching = config.parallel_config, config.cache_config.enable_prefix_caching
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "context parallelism. Use tensor or pipeline parallelism"
    for group, manager in enumerate(managers):
        name = type(manager).__name__
        if name not in KINDS or group not in cache.prefix_cacheable_group_ids:
            return f"the layers that vLLM keeps with its {name}. Leave out --kv-transfer-config"
        if KINDS[name] != "full" and not caching:
            return "a hybrid model without vLLM's own prefix cache. Set --enable-prefix-caching"
        if getattr(getattr(manager, "kv_cache_spec", None), "non_causal", False):
            return "attention that is not causal. Leave out --kv-transfer-config"
    if cache.needs_kv_cache_zeroing and getattr(config, "use_v2_model_runner", False):
        from vllm.v1.worker.gpu.kv_connector import KVConnector

        if not hasattr(KVConnector, "handle_preemptions"):
            return (
                "this model under this vLLM's V2 model runner, which zeroes a block before a connector hears that it "
                "is reused. Upgrade vLLM, or set VLLM_USE_V2_MODEL_RUNNER=0"
            )
    return None


def _window(kind: Kind, manager: Any) -> int | None:
    if kind == "window":
        return int(UNBOUNDED - manager.get_num_skipped_tokens(UNBOUNDED) + 1)
    return manager.attention_chunk_size if kind == "chunked" else None


def _model_key(config: Any, stated_weights: str) -> Key:
    if config.load_config.load_format == "dummy" and not stated_weights:
        return private_key()
    draft = config.speculative_config and config.speculative_config.draft_model_config
    models = [config.model_config, *([draft] if draft else [])]
    sources = dict.fromkeys((model.model_weights or model.model, model.revision) for model in models)
    weights = (weights_digest(name, revision, stated_weights, math.inf) or private_key() for name, revision in sources)
    lora, parallel = config.lora_config, config.parallel_config
    settings = settings_digest(
        version("vllm"),
        [_settings(model) for model in models],
        (config.cache_config.cache_dtype, config.cache_config.kv_sharing_fast_prefill, lora and lora.lora_dtype),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
    )
    return digest(*weights, settings)


def _settings(model: Any) -> object:
    """Those that change KV, with the config as overridden, and without the path that it came from."""
    config = sorted((str(name), value) for name, value in model.hf_config.to_dict().items() if name != "_name_or_path")
    media = model.multimodal_config
    pixels = media and (media.mm_processor_kwargs, media.video_pruning_rate)
    return config, model.dtype, model.quantization, model.disable_sliding_window, pixels
