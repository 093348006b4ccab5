"""All that touches vLLM's private structs. They change between versions, so `load` admits only those in VERSIONS."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from kvtide.core.batch import pack_logprobs
from kvtide.errors import NotFiniteError
from kvtide_service.vllm_engine.step import NewRequest, Step, StepResult


class Cache(NamedTuple):
    """vLLM's KV cache."""

    blocks: int
    managers: list[str]  # the class that would allocate each group's blocks
    needs_zeroing: bool
    layers: list[Tensor]  # each [blocks, ...]
    backends: list[str]


def is_v2(config: Any) -> bool:
    """Return whether this config gets the V2 model runner. vLLM 0.36 has no other."""
    return bool(getattr(config, "use_v2_model_runner", True))


def start(config: Any) -> tuple["ModelRunner", Cache]:
    """Load the weights, allocate the cache and capture the CUDA graphs, as `vllm serve` does."""
    config.model_config.original_max_model_len = -1  # accept a cache that is shorter than the context
    if hasattr(config.cache_config, "enable_extensible_kv_cache"):
        config.cache_config.enable_extensible_kv_cache = False  # it would give each layer a range of its own
    core = EngineCore(config, Executor.get_class(config), False)  # its scheduler is never run
    cache = core.scheduler.kv_cache_config
    context = config.compilation_config.static_forward_context
    layers = [context[name] for group in cache.kv_cache_groups for name in group.layer_names]
    return ModelRunner(core.model_executor, is_v2(config)), Cache(
        cache.num_blocks,
        [type(manager).__name__ for manager in core.scheduler.kv_cache_manager.coordinator.single_type_managers],
        cache.needs_kv_cache_zeroing,
        [layer.kv_cache for layer in layers],
        sorted({layer.get_attn_backend().get_name() for layer in layers}),
    )


class ModelRunner:
    """vLLM's executor, with one worker in this process."""

    def __init__(self, executor: Any, v2: bool) -> None:
        self._executor = executor
        self._v2 = v2

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._executor.driver_worker.get_model()
        return model

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Issue a step to the device. The function that this returns waits for it."""
        output = SchedulerOutput.make_empty()
        output.num_scheduled_tokens = step.counts
        output.total_num_scheduled_tokens = step.total
        output.num_common_prefix_blocks = [0]
        output.scheduled_new_reqs = [self._new_request(request) for request in step.new]
        output.finished_req_ids = {request.name for request in step.new}
        cached = output.scheduled_cached_reqs
        cached.req_ids = step.names
        cached.num_computed_tokens = step.computed
        cached.num_output_tokens = step.generated
        cached.new_block_ids = step.blocks
        for at in step.replaced:
            self._replace_table(cached, at)
        try:
            self._executor.execute_model(output, non_block=True)
            future = self._executor.sample_tokens(None, non_block=True)
            if future.done():
                future.result()  # raise now, before a later step is launched
        except Exception:
            if self._v2:  # or these writes would race with those of the retry, which may use the same rows
                runner = self._executor.driver_worker.model_runner
                for state in runner.req_states, runner.model_state, runner.block_tables:
                    state.apply_staged_writes()
            raise
        return lambda: _result(future.result())

    def execute_empty(self) -> None:
        """Take part in a step of an expert-parallel group, with no tokens of this rank's."""
        self._executor.execute_dummy_batch()

    def _replace_table(self, cached: Any, at: int) -> None:
        """Replace a request's table without sending its tokens again, the last of which may not be sampled yet."""
        name = cached.req_ids[at]
        if self._v2:
            runner = self._executor.driver_worker.model_runner
            index = runner.req_states.req_id_to_index[name]
            runner.block_tables.append_block_ids(index, cached.new_block_ids[at], overwrite=True)
            cached.new_block_ids[at] = None
        else:
            cached.resumed_req_ids.add(name)

    def _new_request(self, request: NewRequest) -> Any:
        sampling = request.sampling
        params = SamplingParams(
            temperature=min(sampling.temperature, 1.0),
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            logprobs=sampling.logprobs,
        )
        # Set afterwards, since the constructor refuses a high temperature, and takes a seed of -1 for none.
        params.temperature = max(params.temperature, sampling.temperature)
        if self._v2 and sampling.temperature and sampling.seed_given:  # a seed turns off the fused sampler
            params.seed = int.from_bytes(sampling.seed.to_bytes(8), signed=True)
        return NewRequestData(
            req_id=request.name,
            prompt_token_ids=request.tokens,
            prefill_token_ids=request.tokens,
            mm_features=[],
            sampling_params=params,
            pooling_params=None,
            block_ids=(request.blocks,),
            num_computed_tokens=request.computed,
            lora_request=None,
        )


def _result(output: Any) -> StepResult:
    if output.num_nans_in_logits and any(output.num_nans_in_logits.values()):
        raise NotFiniteError("the model's logits are NaN. Check its weights, or try another --dtype or --kv-dtype.")
    found = output.logprobs
    logprobs = None if found is None else pack_logprobs(found.logprob_token_ids, found.logprobs)
    return StepResult(output.req_ids, output.sampled_token_ids, logprobs)
