"""vLLM's own scheduler, pool and output aggregator around the connector, with a checking model in place of a real one.

Each token's KV is a hash of all that should decide it, with the parameters of every shard. Every step verifies, in
every shard, all that attention would read, so a wrong or stale byte fails the test that is running.
"""

import json
import pickle
import time
from collections import deque
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch
from zlib import crc32

import torch
from torch import nn
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from kvtide_service.connectors.vllm import worker

BLOCK, LAYERS, VOCAB, MAX_LEN = 16, 3, 1000, 2048
PAGE_BYTES = LAYERS * 1024  # of every group below, so that one service has slots for them all


class Layers(NamedTuple):
    """One group. vLLM has described these in two ways: by a class of spec, and later by a manager's parameters."""

    rule: str
    parameters: tuple = ()
    block_size: int = BLOCK
    heads: int = 2
    same_in_every_shard: bool = False

    def group(self, names):
        """Returns the group, and the spec of its pages."""
        shape = {"num_kv_heads": self.heads, "head_size": 128 // self.heads // self.block_size, "dtype": torch.float32}
        shape = {"shapes": ((256,),), "dtypes": (torch.float32,)} if self.rule == "Mamba" else shape
        parameters = dict(self.parameters)
        if hasattr(kv, "KVCacheGroupSpec"):
            parameters |= {"mamba_cache_mode": "align"} if self.rule == "Mamba" else {}
            spec = getattr(kv, f"{self.rule}Spec")(block_size=self.block_size, **shape, **parameters)
            return kv.KVCacheGroupSpec(names, spec), spec
        parameters |= {"enable_prefix_caching": True} if self.rule == "Mamba" else {}
        spec = (kv.MambaSpec if self.rule == "Mamba" else kv.AttentionSpec)(block_size=self.block_size, **shape)
        manager = getattr(single_type_kv_cache_manager, f"{self.rule}Manager")
        layer = kv.KVCacheLayerConfig(kv.ManagerConfig(manager, manager.Params(**parameters)), spec)
        return kv.KVCacheGroup.from_layers(dict.fromkeys(names, layer)), spec

    def first_visible(self, position):
        parameters = dict(self.parameters)
        if chunk := parameters.get("attention_chunk_size"):
            return position - position % chunk
        return max(0, position + 1 - parameters.get("sliding_window", MAX_LEN))


FULL = Layers("FullAttention")
MLA = Layers("FullAttention", heads=1, same_in_every_shard=True)
WINDOW = Layers("SlidingWindow", (("sliding_window", 40),))
SHORT_WINDOW = Layers("SlidingWindow", (("sliding_window", 20),), block_size=8)
CHUNKED = Layers("ChunkedLocalAttention", (("attention_chunk_size", 64),))
STATE = Layers("Mamba")
FIRST_STAGE = SimpleNamespace(rank_in_group=0)


def model_folder(folder, weights=b"weights", **changes):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB, "dtype": "float32"}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config | changes))
    Path(folder, "model.safetensors").write_bytes(weights)
    return folder


class Model(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(crc32(weights) >> 1), requires_grad=False)

    def load_weights(self, weights):
        self.weight.fill_(crc32(weights) >> 1)


class Shard(WorkerBase):
    """A worker: its parameter, its pool, and its half of the connector."""

    def __init__(self, config, cache, layout, rank):
        self.number = rank // cache.kv_tp_replicas
        self.model = Model(Path(config.model_config.model, "model.safetensors").read_bytes())
        self.layers = allocate_kv_cache(cache, torch.device("cpu"), layout)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        places = {"get_tensor_model_parallel_rank": lambda: rank, "get_pp_group": lambda: FIRST_STAGE}
        with patch.multiple(worker, **places):
            self.connector.register_kv_caches(self.layers)
        connectors = getattr(self.connector, "_connectors", [self.connector])
        self.side = next(one._worker for one in connectors if hasattr(one, "_worker"))

    def get_model(self):
        return self.model

    def overwrite(self, weights, shard=None):
        """As a worker extension may, without `load_weights`."""
        if shard in (None, self.number):
            self.model.weight.copy_(Model(weights).weight)

    def synchronize_device(self):
        pass

    def execute_dummy_batch(self):
        pass

    def step(self, step, work, groups):
        orders = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        self.connector.handle_preemptions(orders)
        self.connector.bind_connector_metadata(orders)
        for tables, hashes, start, checked in work:
            for (spec, names), table in zip(groups, tables, strict=True):
                for name in names:
                    values = hashes ^ crc32(f"{name} {self.number}".encode()) >> 1
                    self._run(spec, self.layers[name].view(torch.int32), table, values, start, checked)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(step.finished_req_ids)
        progress = self.connector.build_connector_worker_meta()
        self.connector.clear_connector_metadata()
        loads = {"finished_recving": results.finished_recving, "failed_recving": results.failed_recving}
        return KVConnectorOutput(**loads, kv_connector_worker_meta=progress)

    def _run(self, spec, layer, table, values, start, checked):
        """`layer` is [blocks, heads, tokens, content]."""
        size, end = spec.block_size, len(values)
        if spec is STATE:
            assert not start or (layer[table[(start - 1) // size]] == values[start - 1]).all(), "wrong state"
            layer[table[(end - 1) // size]] = values[-1]
            return
        first = spec.first_visible(start)
        old, new, table = torch.arange(first, start), torch.arange(start, end), torch.tensor(table)
        assert not checked or (layer[table[old // size], :, old % size] == values[old, None, None]).all(), "wrong KV"
        layer[table[new // size], :, new % size] = values[new, None, None]


class Executor:
    is_sleeping = False

    def __init__(self, workers):
        self.workers = workers

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return pickle.loads(pickle.dumps([getattr(worker, method)(*args) for worker in self.workers]))

    def add_lora(self, lora):
        return True

    def execute_dummy_batch(self):
        self.collective_rpc("execute_dummy_batch")

    reset_mm_cache = reset_encoder_cache = lambda self: None


class Engine(core.EngineCore):
    """vLLM's own resets, pauses and calls to the workers, around a loop of its own."""

    @patch.object(type(current_platform), "check_and_update_config", lambda *_: None)  # it asks for kernels
    def __init__(self, folder, socket, specs=(FULL,), *, shards=1, blocks=256, **settings):
        """`settings` may have layout, backend, overlapped, caching, batch, configure and options for the connector."""
        configure = settings.pop("configure", lambda config: None)
        layout = kv.KVCacheLayout[settings.pop("layout", "LBHNC")]
        backend = SimpleNamespace(get_name=lambda name=settings.pop("backend", "A"): name)  # noqa: B008
        overlapped, caching = settings.pop("overlapped", False), settings.pop("caching", True)
        limits = {"max_num_seqs": settings.pop("batch", 64), "max_num_batched_tokens": 256, "max_model_len": MAX_LEN}
        config = VllmConfig(
            model_config=ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=MAX_LEN, dtype="float32"),
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=caching),
            scheduler_config=SchedulerConfig(**limits, is_encoder_decoder=False, async_scheduling=False),
            kv_transfer_config=KVTransferConfig(
                kv_connector="KVTideConnector",
                kv_connector_module_path="kvtide_service.connectors.vllm",
                kv_role="kv_both",
                kv_connector_extra_config={"socket": socket, "wait_s": 30, **settings},
            ),
        )
        config.scheduler_config.async_scheduling = overlapped
        config.cache_config.num_gpu_blocks, config.parallel_config.tensor_parallel_size = blocks, shards
        config.cache_config.block_size = min(spec.block_size for spec in specs)
        if STATE in specs:
            vars(config.cache_config).update(mamba_cache_mode="align", mamba_block_size=BLOCK)
        self.groups = [(spec, [f"{number}.{layer}" for layer in range(LAYERS)]) for number, spec in enumerate(specs)]
        groups, pages = zip(*(spec.group(names) for spec, names in self.groups), strict=True)
        strides = kv.compute_layout_strides(pages[0], blocks, LAYERS, layout)[:2]
        tensors = [kv.KVCacheTensor(blocks * PAGE_BYTES, names, *strides) for _, names in self.groups]
        replicas = shards if specs[0].same_in_every_shard else 1
        cache = kv.KVCacheConfig(blocks, tensors, list(groups), kv_tp_replicas=replicas)
        cache.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context |= {name: layer for _, names in self.groups for name in names}

        configure(config)
        block_size, hash_size = resolve_kv_cache_block_sizes(cache, config)
        self.shards = [Shard(config, cache, layout, rank) for rank in range(shards)]
        self.vllm_config, self.model_executor, self.mm_receiver_cache = config, Executor(self.shards), None
        if hasattr(core, "CheckpointState"):
            self._checkpoint_state, self._set_kv_cache_reclaimable = core.CheckpointState.RUNNING, lambda _: None
        kind = AsyncScheduler if overlapped else Scheduler
        self.scheduler = kind(config, cache, StructuredOutputManager(config), block_size, hash_size)
        self.shake_hands()
        for shard in self.shards:
            shard.side._client.settle()
        hash_function = get_hash_fn_by_name("sha256")
        init_none_hash(hash_function)
        self._hasher, self._aggregator = get_request_block_hasher(hash_size, hash_function), KVOutputAggregator(shards)
        self._names, self._steps, self._depth = map(str, count()), deque(), 1 + overlapped
        self._hashes, self._weights = {}, {}
        self.expert_ranks = [self]  # whose parameters its KV depends on
        self.computed_tokens = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connector in self.scheduler.connector, *(shard.connector for shard in self.shards):
            connector.shutdown()

    def shake_hands(self):
        hellos = {(0, rank): shard.connector.get_handshake_metadata() for rank, shard in enumerate(self.shards)}
        if all(hellos.values()):
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(pickle.loads(pickle.dumps(hellos)))

    def update(self, weights, shard=None):
        self.collective_rpc("overwrite", args=(weights, shard))

    def add(self, prompt, new_tokens=1, meaning="", **options):
        """`meaning` is whatever else should decide its KV, such as an adapter's weights."""
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **options.pop("sampling", {}))
        name = options.pop("request_id", None) or next(self._names)
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **options)
        hashes = self._hashes[request.request_id] = [crc32(meaning.encode()) >> 1]
        media = {one.mm_position.offset: one.identifier for one in request.mm_features}
        for position, token in enumerate(prompt):
            hashes.append(crc32(f"{token}{media.get(position, '')}".encode(), hashes[-1]) >> 1)
        self.scheduler.add_request(request)
        return request

    def step(self):
        step, work, sampled = self.scheduler.schedule(), [], []
        parameters = [shard.model.weight.item() for engine in self.expert_ranks for shard in engine.shards]
        weights = crc32(repr(parameters).encode()) >> 1
        for name, tokens in step.num_scheduled_tokens.items():
            hashes, end = self._hashes[name], self.scheduler.requests[name].num_computed_tokens
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            # A request that keeps its pages through an update goes on with the KV of both weights, as in vLLM.
            checked = (
                self._weights.setdefault((name, self.scheduler.requests[name].num_preemptions), weights) == weights
            )
            work.append((tables, torch.tensor(hashes[1 : end + 1], dtype=torch.int32) ^ weights, end - tokens, checked))
            sampled.append([hashes[-1] % VOCAB] if end == len(hashes) - 1 else [])
            hashes += [crc32(str(token).encode(), hashes[-1]) >> 1 for token in sampled[-1]]
            self.computed_tokens += tokens
        names = list(step.num_scheduled_tokens)
        fields = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__annotations__:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        outputs = [
            ModelRunnerOutput(**fields, kv_connector_output=shard.step(step, work, self.groups))
            for shard in self.shards
        ]
        self._steps.append((step, self._aggregator.aggregate(outputs)))
        while len(self._steps) >= (self._depth if names else 1):
            self.scheduler.update_from_output(*self._steps.popleft())
        time.sleep(0.001)  # for the connector's threads, which a real forward pass leaves time for

    def finish(self):
        while self.scheduler.has_requests() or self._steps:
            self.step()

    def hit(self, prompt, **options):
        """Run a request with nothing in vLLM's own cache. Returns the tokens that it did not compute."""
        assert self.scheduler.reset_prefix_cache()
        return self.run(prompt, **options)

    def run(self, prompt, new_tokens=1, **options):
        before, request = self.computed_tokens, self.add(prompt, new_tokens, **options)
        self.finish()
        assert request.status.name == "FINISHED_LENGTH_CAPPED"
        return len(prompt) + new_tokens - 1 - (self.computed_tokens - before)
