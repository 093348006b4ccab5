"""From vLLM's groups and shards to kvtide's layout, and the identity of its model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtide.core.pages.footprint import UNBOUNDED
from kvtide.core.pages.keys import Key, digest
from kvtide.core.protocol.connector import MAX_GROUPS, ModelInfo, Paging
from kvtide.errors import InputError
from kvtide.layout.groups import Kind
from kvtide_service.connectors.identity import Identity, settings_digest
from kvtide_service.connectors.vllm.messages import Lane, Shard
from kvtide_service.connectors.vllm.settings import Described
from kvtide_service.net.stream import network_namespace
from kvtide_service.tokenizer_digest import absolute_model, tokenizer_digest

# By the exact type of a group's manager: their subclasses keep or rewrite pages by rules of their own.
KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "state",
}


class Track(NamedTuple):
    """A series of vLLM's blocks in one of its groups, with one for each of kvtide's blocks.

    kvtide's block is as long as the longest group's, so a group with shorter blocks has `per_block` tracks. In a track,
    kvtide's block n is vLLM's block `n * per_block + part`.
    """

    group: int
    per_block: int
    part: int
    kind: Kind
    window: int | None


class Plan(NamedTuple):
    served: ModelInfo  # with no model key, since that can change
    tracks: list[Track]
    lanes: tuple[Lane, ...]
    pool_bytes: int
    form: Key  # a digest of the pages' sizes and byte order

    def identity(self, described: Described, parameters: Key | None) -> Identity:
        files_key = described.files_key and digest(b"vllm", described.files_key, self.form)
        return Identity(digest(b"vllm", described.settings, self.form), files_key, parameters)


def plan_of(config: Any, cache: Any, managers: Sequence[Any], shards: list[Shard]) -> Plan:
    if problem := _problem(config, cache, managers, shards):
        raise InputError(f"kvtide's connector cannot serve {problem}.")
    block_size = math.lcm(*(manager.block_size for manager in managers))
    tracks: list[Track] = []
    for group, manager in enumerate(managers):
        kind = KINDS[type(manager).__name__]
        per_block = block_size // manager.block_size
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
    model = config.model_config
    every = [stack for some in stacks.values() for stack in some]
    paging = Paging(
        tuple(
            (tracks[lane.track].kind, tracks[lane.track].window, stacks[lane.place][lane.stack].page_bytes)
            for lane in lanes
        ),
        block_size,
        "bf16" if any(stack.bf16 for stack in every) else "fp16",
        model.max_model_len,
        model.get_vocab_size(),
    )
    # Any block of the pool can serve any group. One of them is vLLM's null block.
    block_bytes = max(sum(stack.page_bytes for stack in every if stack.group == track.group) for track in tracks)
    tokenizer = b"" if model.skip_tokenizer_init else tokenizer_digest(model.tokenizer, model.tokenizer_revision)
    source = absolute_model(model.tokenizer) if tokenizer else ""
    served = ModelInfo(model.served_model_name, b"", paging, shards[0].device, tokenizer, source)
    form = settings_digest(paging, list(stacks.items()))
    return Plan(served, tracks, lanes, (cache.num_blocks - 1) * block_bytes, form)


def _problem(config: Any, cache: Any, managers: Sequence[Any], shards: list[Shard]) -> str | None:
    parallel, caching = config.parallel_config, config.cache_config.enable_prefix_caching
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "context parallelism. Use tensor or pipeline parallelism"
    if {shard.network for shard in shards} != {network_namespace()}:
        return (
            "tensor or pipeline parallelism across nodes or pods, since a hit needs all shards in one host tier. "
            "Keep each DP rank on one node"
        )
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
