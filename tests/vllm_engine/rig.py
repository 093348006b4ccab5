"""`kvtide serve --engine vllm` on the CPU stand-ins, and plain vLLM to compare it with."""

import os
import shlex
import sys
from contextlib import contextmanager
from unittest.mock import patch

from benchmarks.peers.vllm_server import ENVIRONMENT, HERE, STAND_INS

import serving
from connectors.tiny_models import Tiny
from engines.hosted import Hosted
from kvtide.core.config import pool_bytes_for
from kvtide.engines.runner import Pipeline, Runner
from kvtide.memory.pool import Pool
from kvtide_service.actors.hosting import Load, load_rank
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import resolve_model
from kvtide_service.vllm_engine.layout import vllm_model
from kvtide_service.vllm_engine.load import ENVIRONMENT as HOSTED_ENVIRONMENT

V2 = "TRITON_INTERPRET" in os.environ  # on a CPU, vLLM's V2 runner needs Triton's interpreter
BLOCK = 16
MAX_SEQ_LEN = 512
SIZES = {"block_size": BLOCK, "max_seq_len": MAX_SEQ_LEN, "max_batch_size": 8, "max_prefill_tokens": 64}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": 32}

sys.path.append(str(HERE))


def tiny_llama(folder):
    return Tiny.random(folder, "llama")


def tiny_gemma(folder):
    return Tiny.random(folder, "gemma3_text", sliding_window=20, layer_types=["sliding_attention", "full_attention"])


def tiny_mla(folder):
    return Tiny.random(folder, "deepseek_v3", first_k_dense_replace=2, **MLA)


def tiny_deepseek(folder):
    """MLA in DeepSeek's own sizes, which the GPU kernels need."""
    return Tiny.random(folder, "deepseek_v3", num_attention_heads=16, num_key_value_heads=16, first_k_dense_replace=2)


@contextmanager
def serve_vllm(model, *flags, vllm_args=(), env=()):
    path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    engine = "--engine", "vllm", "--vllm-args", shlex.join([*STAND_INS, *vllm_args])
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    arguments = *engine, "--model", model, "--device", "cpu", "--dtype", "fp32", *sizes, "--host-size", "256MiB"
    with serving.serve(*arguments, *flags, env=os.environ | {"PYTHONPATH": path} | dict(env)) as served:
        yield served


def load_here(model, *vllm_args, device="cpu", **settings):
    """Load a rank's engine into this process."""
    vllm_args = shlex.join([*(STAND_INS if device == "cpu" else ()), *vllm_args])
    defaults = SIZES | {"model": str(model), "engine": "vllm", "dtype": "fp32", "device_tokens": 192}
    settings = Settings.load(defaults | settings | {"vllm_args": vllm_args})
    model = vllm_model(settings, resolve_model(settings))
    pool_bytes = settings.device_tokens and pool_bytes_for(model.layout, settings.device_tokens)
    load = Load(settings, model, device, 1, pool_bytes)
    return load, load_rank(load)


class HostedVllm(Hosted):
    """The core and vLLM's runner in this process, with two steps in flight where the runner can do that."""

    def __init__(self, model, *vllm_args, **settings):
        load, loaded = load_here(model, "--async-scheduling", *vllm_args, **settings)
        layout, size = load.model.layout, len(loaded.memory)
        self.pool = Pool(layout, size, load.device, loaded.memory)
        self.hosted = loaded.build(self.pool)
        self.launch = self.hosted.launch
        sizes = {name: SIZES[name] for name in ("max_batch_size", "max_prefill_tokens")}
        super().__init__(None, layout, size, 32 << 20, async_scheduling=bool(self.launch), **sizes)

    def equip(self, model):
        runner = Runner(self.rank, self.hosted.apply)
        self.pipeline = Pipeline(runner, lambda batch: self.launch(batch))
        return self.pool, self.hosted.engine, runner

    def run(self, batch):
        return self.pipeline.advance(batch) if self.launch else super().run(batch)


class Plain:
    """vLLM under its own scheduler, in this process, with no prefix cache."""

    def __init__(self, model, device="cpu", **arguments):
        defaults = {
            "dtype": "float32",
            "block_size": BLOCK,
            "max_model_len": MAX_SEQ_LEN,
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": 64 << 20,
            "gpu_memory_utilization": 0.01,
            "enable_prefix_caching": False,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
        }
        if device == "cpu":
            defaults |= {"enforce_eager": True, "worker_cls": "vllm_on_cpu.Worker"}
            defaults |= {"kernel_config": {"enable_jit_warmup": False}, "compilation_config": {"custom_ops": ["none"]}}
        # vLLM reads its variables once in a process, and a hosted engine may follow in this one.
        with patch.dict(os.environ, (ENVIRONMENT if device == "cpu" else {}) | HOSTED_ENVIRONMENT):
            from vllm import LLM

            self._llm = LLM(str(model), **defaults | arguments)

    def score(self, tokens):
        """The logprob of each token after the first."""
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (found,) = self._llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        return [scores[token].logprob for token, scores in zip(tokens[1:], found.prompt_logprobs[1:], strict=True)]

    def outputs(self, prompts, new_tokens, **sampling):
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **{"temperature": 0} | sampling)
        found = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [request.outputs[0] for request in found]

    def generate(self, prompts, new_tokens, **sampling):
        return [list(output.token_ids) for output in self.outputs(prompts, new_tokens, **sampling)]
