"""`kvtide serve --engine vllm` on the CPU stand-ins, and plain vLLM to compare it with."""

import os
import shlex
from contextlib import contextmanager
from unittest.mock import patch

from benchmarks.peers.vllm_server import ENVIRONMENT, HERE

import serving

BLOCK = 16
MAX_SEQ_LEN = 512
STAND_INS = "--enforce-eager", "--worker-cls", "vllm_on_cpu.Worker", "--compilation-config", '{"custom_ops": ["none"]}'


@contextmanager
def serve_vllm(model, *flags, vllm_args=(), env=()):
    path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    engine = "--engine", "vllm", "--vllm-args", shlex.join([*STAND_INS, *vllm_args])
    sizes = "--block-size", BLOCK, "--max-seq-len", MAX_SEQ_LEN, "--max-batch-size", 8, "--max-prefill-tokens", 64
    arguments = *engine, "--model", model, "--device", "cpu", "--dtype", "fp32", *sizes, "--host-size", "256MiB"
    with serving.serve(*arguments, *flags, env=os.environ | {"PYTHONPATH": path} | dict(env)) as served:
        yield served


class Plain:
    """vLLM under its own scheduler, in this process, with no prefix cache."""

    def __init__(self, model, **arguments):
        with patch.dict(os.environ, ENVIRONMENT):
            from vllm import LLM

            defaults = {
                "dtype": "float32",
                "enforce_eager": True,
                "worker_cls": "benchmarks.peers.vllm_on_cpu.Worker",
                "compilation_config": {"custom_ops": ["none"]},
                "block_size": BLOCK,
                "max_model_len": MAX_SEQ_LEN,
                "max_num_seqs": 8,
                "num_gpu_blocks_override": 128,
                "kv_cache_memory_bytes": 1 << 20,
                "enable_prefix_caching": False,
                "skip_tokenizer_init": True,
                "generation_config": "vllm",
            }
            self._llm = LLM(str(model), **defaults | arguments)

    def outputs(self, prompts, new_tokens, **sampling):
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **{"temperature": 0} | sampling)
        found = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [request.outputs[0] for request in found]

    def generate(self, prompts, new_tokens, **sampling):
        return [list(output.token_ids) for output in self.outputs(prompts, new_tokens, **sampling)]
