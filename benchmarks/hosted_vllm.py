"""`kvtide serve --engine vllm` beside vLLM under its own scheduler, with the same model and the same memory.

.venv-vllm/bin/python benchmarks/hosted_vllm.py [pressure] [spare] [--toy]
python benchmarks/hosted_vllm.py --device cuda --model Qwen/Qwen3-8B --shorter 4 --fewer 2

The workload is one rank's share of the one in `admission.py wedge`: 512 clients send 2,560 requests of 1,024 tokens in
and 8,192 out, to a pool of 1,200,512 tokens. --shorter divides the lengths, --fewer the clients and the requests, and
both divide the pool. Under `spare` the pool holds every client's whole request, and the answers are shorter to fit.

kvtide is the whole service, called over gRPC. vLLM runs with no server, at each of --watermarks, and keeps its prefix
cache. Its OffloadingConnector also offloads answers, and on a CPU its copies end at once. The second command needs a
GPU of 80 GB, and 70 GB of host memory.

kvtide takes a few more steps than vLLM, most likely because it suspends a sequence while each still has room for 12
tokens, so that the copy ends in time. vLLM fills its pool, and then drops a sequence's KV.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from admission import DEEPSEEK_R1_FP8, POOL_BYTES
from peers.vllm_counted import Outcome, run_vllm
from peers.vllm_server import ENVIRONMENT, HERE, STAND_INS
from tables import arguments_for, print_table

from kvtide.layout.config import DTYPE_NAMES
from kvtide_service import AsyncClient
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import resolve_model
from service import serving

PROMPT_TOKENS, NEW_TOKENS, CLIENTS, WAVES = 1024, 8192, 512, 5
POOL_TOKENS = POOL_BYTES // DEEPSEEK_R1_FP8.bytes_per_token
BLOCK_SIZE = 16
STEP_TOKENS = 8192


class Workload(NamedTuple):
    prompts: list[list[int]]
    new_tokens: int
    clients: int  # each sends its next request when its last has ended


class Comparison:
    """Runs one workload on each engine in turn, each in new processes."""

    def __init__(self, arguments, new_tokens):
        self._arguments = arguments
        self._model = resolve_model(Settings(model=arguments.model, block_size=BLOCK_SIZE))
        random, clients = np.random.default_rng(0), CLIENTS // arguments.fewer
        size = (WAVES + 1) * clients, PROMPT_TOKENS // arguments.shorter
        prompts = random.integers(self._model.layout.vocab_size, size=size).tolist()
        self._warm_up = Workload(prompts[:clients], 4, clients)
        self.workload = Workload(prompts[clients:], new_tokens, clients)
        self._max_seq_len = len(prompts[0]) + new_tokens
        self._pool_blocks = pool_tokens(arguments) // BLOCK_SIZE
        self._pool_bytes = self._pool_blocks * self._model.layout.block_bytes
        self._vllm_args = [*(STAND_INS if arguments.device == "cpu" else ()), *shlex.split(arguments.vllm_args)]

    def vllm(self, *flags):
        own = {
            "model": self._arguments.model,
            "dtype": next(name for name, short in DTYPE_NAMES.items() if short == self._model.dtype),
            "block-size": BLOCK_SIZE,
            "kv-cache-memory-bytes": self._pool_bytes + self._model.layout.block_bytes,  # with its block for padding
            "max-model-len": self._max_seq_len,
            "max-num-seqs": self.workload.clients,
            "max-num-batched-tokens": STEP_TOKENS + self.workload.clients,
        }
        flags = [*as_flags(own), *self._vllm_args, *flags]
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), os.dup2, (2, 1)) as process:
            return process.submit(run_vllm, flags, self._pool_blocks, self._warm_up, self.workload).result()

    def offloading(self, pools, *flags):
        """By default vLLM offloads only prompts, and would recompute the answers."""
        options = {"cpu_bytes_to_use": int(pools * self._pool_bytes), "offload_prompt_only": False}
        if self._arguments.device == "cpu":
            options |= {"spec_name": "Spec", "spec_module_path": "vllm_offloading_on_cpu"}
        config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
        return self.vllm("--kv-transfer-config", json.dumps(config), *flags)

    def kvtide(self, pools):
        own = {
            "model": self._arguments.model,
            "device": self._arguments.device,
            "ranks": 1,
            "block-size": BLOCK_SIZE,
            "device-tokens": self._pool_blocks * BLOCK_SIZE,
            "host-size": f"{pools * self._pool_bytes / 1024:f}KiB",
            "max-seq-len": self._max_seq_len,
            "max-batch-size": self.workload.clients,
            "max-prefill-tokens": STEP_TOKENS,
            "vllm-args": shlex.join(self._vllm_args),
        }
        with serving("--engine", "vllm", "--no-prefix-reuse", *as_flags(own)) as address:
            return self._arguments.run(self._measure(address))

    async def _measure(self, address):
        async with AsyncClient(address) as client:
            await generate(client, *self._warm_up)
            before = await counts(client)
            start_s = time.perf_counter()
            answers = await generate(client, *self.workload)
            seconds = time.perf_counter() - start_s
            return Outcome(*(await counts(client) - before).tolist(), seconds, answers)


def as_flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def pool_tokens(arguments):
    return POOL_TOKENS // arguments.shorter // arguments.fewer


async def generate(client, prompts, new_tokens, clients):
    async def ask(prompt):
        async with open_requests:
            return (await client.generate(prompt, new_tokens, ignore_eos=True)).tokens

    open_requests = asyncio.Semaphore(clients)
    return await asyncio.gather(*map(ask, prompts))


async def counts(client):
    await asyncio.sleep(1)  # for the rank's last report
    (rank,) = (await client.status()).ranks
    return np.array([rank.counters[name] for name in ("steps", "recomputed_tokens", "suspensions")])


def rows(runs):
    """Each of `runs` is an engine's name, its host memory in pools, and its outcome."""
    counted = "steps", "recomputed tokens", "suspensions", "tokens/s"
    yield "engine", "host, pools", *counted, "steps / first row", "tokens/s / first row", "same answers", "load average"
    first = None
    for name, pools, outcome in runs:
        first = first or outcome
        rate = sum(map(len, outcome.answers)) / outcome.seconds
        same = sum(ours == theirs for ours, theirs in zip(outcome.answers, first.answers, strict=True))
        yield (
            name,
            f"{pools:g}",
            *(f"{count:,.0f}" for count in (outcome.steps, outcome.recomputed_tokens, outcome.suspensions, rate)),
            f"{outcome.steps / first.steps:.3f}",
            f"{first.seconds / outcome.seconds:.2f}",
            f"{same} of {len(first.answers)}",
            f"{os.getloadavg()[0]:.1f}",
        )


def pressure(arguments):
    """vLLM keeps its prefix cache, in which a preempted request finds those of its blocks that are left."""
    comparison = Comparison(arguments, NEW_TOKENS // arguments.shorter)
    for watermark in arguments.watermarks:
        yield f"vLLM, watermark {watermark:g}", 0, comparison.vllm(f"--watermark={watermark}")
    for pools in arguments.host_pools:
        for watermark in arguments.watermarks:
            outcome = comparison.offloading(pools, f"--watermark={watermark}")
            yield f"vLLM offloading, watermark {watermark:g}", pools, outcome
        yield "kvtide", pools, comparison.kvtide(pools)


def spare(arguments):
    """No prompt is repeated, so both engines do without their prefix caches."""
    share = pool_tokens(arguments) // (CLIENTS // arguments.fewer)
    comparison = Comparison(arguments, share * 3 // 4 - PROMPT_TOKENS // arguments.shorter)
    yield "vLLM", 0, comparison.vllm("--no-enable-prefix-caching")
    yield "kvtide", 1, comparison.kvtide(1)


def tiny_model(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_hidden_layers": 1}
    # With smaller weights, a model repeats one token whatever its KV holds.
    config = LlamaConfig(vocab_size=256, max_position_embeddings=16384, initializer_range=0.15, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


TABLES = {"pressure": pressure, "spare": spare}
TOY = {"shorter": 64, "fewer": 64, "host_pools": [3], "watermarks": [0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", help="by default a tiny one with random weights")
    parser.add_argument("--vllm-args", default="", help="more of vLLM's engine arguments, for every engine")
    parser.add_argument("--shorter", type=int, default=8)
    parser.add_argument("--fewer", type=int, default=16)
    parser.add_argument("--host-pools", type=float, nargs="+", default=[1, 3], help="host memory, in pools")
    parser.add_argument("--watermarks", type=float, nargs="+", default=[0, 0.1], help="for vLLM's --watermark")
    arguments = arguments_for(parser, TABLES, {}, TOY)
    os.environ.update({"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_HOST_IP": "127.0.0.1"})
    if arguments.device == "cpu":
        os.environ.update(ENVIRONMENT)
        sys.path.append(str(HERE))
        multiprocessing.set_forkserver_preload(["vllm.v1.engine.llm_engine", "vllm.v1.worker.cpu_worker"])
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        arguments.model = arguments.model or tiny_model(folder)
        arguments.run = runner.run  # gRPC's late events need the loop that they were meant for
        for name in arguments.tables:
            print_table(name, rows(TABLES[name](arguments)))


if __name__ == "__main__":
    main()
