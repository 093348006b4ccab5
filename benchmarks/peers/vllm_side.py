"""vLLM's own KVCacheManager and Scheduler, with its default hash, and with no model behind them."""

import json
import tempfile
from itertools import count
from pathlib import Path
from time import thread_time_ns

import torch
from hosted_side import hosted
from side import MAX_NEW_TOKENS, MAX_SEQ_LEN, SAMPLED_TOKEN, STOP_TOKEN, VOCAB, obey, prompts
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": MAX_SEQ_LEN,
    "vocab_size": VOCAB,
}


class Vllm:
    def __init__(self, model, block_size, pool_tokens, max_new_tokens, overlap=False):
        cache = CacheConfig(block_size=block_size, enable_prefix_caching=True)
        limits = {"max_num_seqs": 512, "max_num_batched_tokens": 4 * MAX_SEQ_LEN, "max_model_len": MAX_SEQ_LEN}
        scheduling = SchedulerConfig(**limits, is_encoder_decoder=False, async_scheduling=overlap)
        config = VllmConfig(model_config=model, cache_config=cache, scheduler_config=scheduling)
        blocks = config.cache_config.num_gpu_blocks = pool_tokens // block_size + 1  # one is its null block
        register_all_kvcache_specs(config)
        spec = FullAttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.bfloat16)
        pool = KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[KVCacheGroupSpec(["0"], spec)])
        self._overlap, self._in_flight = overlap, []
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            vllm_config=config,
            kv_cache_config=pool,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block_size,
            log_stats=False,
        )
        self.scheduler.use_v2_model_runner = True  # its default on a GPU, and the cheaper for the scheduler
        hash_function = get_hash_fn_by_name(cache.prefix_caching_hash_algo)
        init_none_hash(hash_function)
        self._hasher, self._names = get_request_block_hasher(block_size, hash_function), map(str, count())
        self._sampling = SamplingParams(max_tokens=max_new_tokens, stop_token_ids=[STOP_TOKEN])

    def request(self, prompt):
        return Request(next(self._names), prompt, self._sampling, None, block_hasher=self._hasher)

    def cache(self, prompt):
        manager, request = self.scheduler.kv_cache_manager, self.request(prompt)
        manager.new_step_starts()
        blocks, hit, _ = manager.get_computed_blocks(request)
        if manager.allocate_slots(request, len(prompt) - hit, hit, blocks) is None:
            raise RuntimeError("the pool is too small")
        request.num_computed_tokens = len(prompt)
        manager.free(request)
        return hit

    def whole(self, prompt):
        self.scheduler.add_request(self.request(prompt))
        work = self.scheduler.schedule()
        self.scheduler.update_from_output(work, self._forward(work))
        return len(prompt) - work.total_num_scheduled_tokens

    def step(self):
        start = thread_time_ns()
        work = self.scheduler.schedule()
        spent = thread_time_ns() - start
        self._in_flight.append((work, self._forward(work)))
        start = thread_time_ns()
        if len(self._in_flight) == 2 or not self._overlap:
            self.scheduler.update_from_output(*self._in_flight.pop(0))
        return spent + thread_time_ns() - start

    def _forward(self, work):
        names = list(work.num_scheduled_tokens)
        requests = map(self.scheduler.requests.get, names)
        tokens = [[SAMPLED_TOKEN] * (request.num_computed_tokens >= request.num_tokens) for request in requests]
        places = {name: at for at, name in enumerate(names)}
        return ModelRunnerOutput(req_ids=names, req_id_to_index=places, sampled_token_ids=tokens)


def main(folder):
    Path(folder, "config.json").write_text(json.dumps(MODEL))
    model = ModelConfig(folder, skip_tokenizer_init=True, dtype="bfloat16", max_model_len=MAX_SEQ_LEN)

    def decoding(block_size, sequences, tokens, overlap=False):
        vllm = Vllm(model, block_size, sequences * (tokens + MAX_NEW_TOKENS), MAX_NEW_TOKENS, overlap)
        for at in range(sequences):
            vllm.scheduler.add_request(vllm.request(prompts(at, 1, tokens - at % block_size)[0]))
        while not all(request.num_output_tokens for request in vllm.scheduler.requests.values()):
            vllm.step()
        return vllm.step

    obey(
        cache=lambda *sizes: Vllm(model, *sizes, 1).cache,
        whole=lambda *sizes: Vllm(model, *sizes, 1).whole,
        decoding=decoding,
        hosted=hosted,
    )


with tempfile.TemporaryDirectory() as empty:
    main(empty)
