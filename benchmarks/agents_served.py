"""Agents whose contexts outgrow the cache, on real servers. They give no session hints.

python benchmarks/agents_served.py [hosted] [engines] [--ways NAME ...] [--seed N] [--router-flags FLAGS] [--toy]

`hosted` has one hosted rank, called by gRPC. `engines` has two vLLMs from .venv-vllm, called by HTTP. Its peers need
`benchmarks/peers/install.sh routed`. Every way has the same pools, the same host memory in all, and new processes.
The conversations are made up, in the shape of WEKA's coding agents with a 64th of the tokens and of the think times.

Both peers are behind vllm-router's cache-aware policy, store answers too, and evict by LRU, since ARC did worse. On a
CPU, torch's copies stand in for the CUDA copies of vLLM's offloading, and LMCache uses its transfers for engines
without a GPU. LMCache has one server for both engines and chunks of one block. It evicts at 97% full in place of 80%,
and its pause between evictions is scaled like the think times.
"""

import argparse
import asyncio
import json
import os
import re
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial

import aiohttp
import numpy as np
from agent_load import CONTEXT_TOKENS, conversations, prompt_tokens, run_agents
from burst import take_trace
from connector import small_model
from peers.vllm_connectors import BLOCK, ROUTED, lmcache, offloading, start
from peers.vllm_server import Server, call, free_port
from tables import arguments_for, print_table

from kvtide_service import AsyncClient, Client
from service import serving

ENGINES = 2
TOKEN_BYTES = 2 * 2 * 128 * 4  # K and V, of the small model's two layers, in fp32
ROUTER_FLAGS = "--cache-threshold 0.7 --balance-abs-threshold 16"
ORDERS = {"kvtide": (), "arrival": ("--order", "arrival", "--eviction", "lru")}
HEADINGS = "way", "computed prompt tokens", "of those sent", "over the least possible", "steps", "turns/s"
HEADINGS += "first token: median, s", "p99, s", "load average"
START_S = 200


def row(name, workload, run, computed, steps):
    sent, least = prompt_tokens(workload)
    waits_s = (f"{wait_s:.2f}" for wait_s in np.percentile(run.first_tokens_s, [50, 99]))
    counts = f"{computed:,}", f"{computed / sent:.1%}", f"{computed / least:.2f}x", f"{steps:,}"
    return name, *counts, f"{len(run.first_tokens_s) / run.seconds:.1f}", *waits_s, f"{os.getloadavg()[0]:.1f}"


async def through_grpc(address, workload, agents):
    async def stream(prompt, count):
        async for event in kv.stream(prompt, count, ignore_eos=True):
            yield event.tokens

    async with AsyncClient(address) as kv:
        return await run_agents(workload, agents, stream)


def hosted(arguments, model, words):
    yield HEADINGS
    workload = conversations(arguments.conversations, arguments.turns, list(words), arguments.seed)
    flags = "--model", model, "--dtype", "fp32", "--ranks", 1, "--block-size", BLOCK, "--max-seq-len", CONTEXT_TOKENS
    flags += "--device-tokens", ENGINES * arguments.pool_tokens, "--host-size", arguments.host_tokens * TOKEN_BYTES
    for name in filter(ORDERS.__contains__, arguments.ways):
        with serving(*flags, *ORDERS[name]) as address, Client(address) as kv:
            kv.wait_ready(START_S)
            run = asyncio.run(through_grpc(address, workload, arguments.agents))
            counters = kv.status().ranks[0].counters
        yield row(name, workload, run, counters["prefill_tokens"], counters["steps"])


async def through_http(address, workload, agents, words):
    """Prompts are text, since the router matches that. A bias makes every answer repeat one word."""
    word = min(words)

    async def stream(prompt, count):
        body = {"model": "model", "prompt": "".join(map(words.get, prompt)), "max_tokens": count, "stream": True}
        body |= {"temperature": 0, "logit_bias": {word: 100}}
        async with http.post(f"{address}/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield [word] * json.loads(line[6:])["choices"][0]["text"].count(words[word])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:
        return await run_agents(workload, agents, stream)


def wait_for(url, body=None):
    give_up_s = time.monotonic() + START_S
    while time.monotonic() < give_up_s:
        with suppress(OSError), call(url, body):
            return
        time.sleep(0.2)
    sys.exit(f"{url} has not answered within {START_S} s")


def start_engines(stack, arguments, model, socket=None, connector=()):
    flags = "--num-gpu-blocks-override", str(arguments.pool_tokens // BLOCK + 1), "--served-model-name", "model"
    flags += "--worker-extension-cls", "vllm_counted.Tracing"
    servers = [stack.enter_context(Server(socket, *flags, *connector, model=model)) for _ in range(ENGINES)]
    return [server.wait_ready() for server in servers]


def start_router(stack, arguments, servers):
    port = free_port()
    flags = "--worker-urls", *(server.address for server in servers), "--policy", "cache_aware", "--log-level", "error"
    flags += "--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
    start(stack, ROUTED / "bin/vllm-router", *flags, *shlex.split(arguments.router_flags))
    return f"http://127.0.0.1:{port}"


def with_kvtide(order, stack, arguments, model):
    socket, gateway = f"kvtide-benchmark-{time.time_ns()}", f"127.0.0.1:{free_port()}"
    flags = "--engine", "none", "--socket", socket, "--host-size", arguments.host_tokens * TOKEN_BYTES
    kv = stack.enter_context(Client(stack.enter_context(serving(*flags, "--gateway-listen", gateway, *order))))
    servers = start_engines(stack, arguments, model, socket)
    while sum(rank.up for rank in kv.status().ranks) < ENGINES:
        time.sleep(0.1)
    return f"http://{gateway}", servers


def with_offloading(stack, arguments, model):
    """Each engine has its half of the host memory."""
    host_bytes = arguments.host_tokens * TOKEN_BYTES // ENGINES
    connector = offloading(host_bytes, arguments.peer_eviction, arguments.peer_options)
    servers = start_engines(stack, arguments, model, connector=connector)
    return start_router(stack, arguments, servers), servers


def with_lmcache(stack, arguments, model):
    """The engines share one server."""
    connector = lmcache(stack, arguments.host_tokens * TOKEN_BYTES, arguments.peer_eviction, arguments.peer_options)
    servers = start_engines(stack, arguments, model, connector=connector)
    return start_router(stack, arguments, servers), servers


WAYS = {name: partial(with_kvtide, order) for name, order in ORDERS.items()}
WAYS |= {"offloading": with_offloading, "lmcache": with_lmcache}


def measure(name, address, servers, arguments, words):
    """The workers count all that they run, so what is recomputed after a preemption counts too."""
    workload = conversations(arguments.conversations, arguments.turns, list(words), arguments.seed)
    wait_for(f"{address}/v1/completions", {"model": "model", "prompt": "Warm", "max_tokens": 1})
    for server in servers:
        take_trace(server)
        server.generate([1], 1)  # after any call of a worker, kvtide's connector takes the digest of its weights
    run = asyncio.run(through_http(address, workload, arguments.agents, words))
    steps = [step for server in servers for step in take_trace(server)[1:]]
    decoded = sum(turn.answer_tokens - 1 for turns in workload for turn in turns)
    return row(name, workload, run, sum(tokens for step in steps for *_, tokens in step) - decoded, len(steps))


def engines(arguments, model, words):
    yield HEADINGS
    for name in arguments.ways:
        with ExitStack() as stack:
            yield measure(name, *WAYS[name](stack, arguments, model), arguments, words)


def words_of(model):
    """By token, the words that are one token wherever they stand."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    words = {token: tokenizer.decode([token]) for token in range(1000, 9000)}
    plain = {token: word for token, word in words.items() if re.fullmatch(" [a-z]+", word)}
    return {token: word for token, word in plain.items() if tokenizer.encode(word).ids == [token]}


TABLES = {"hosted": hosted, "engines": engines}
FULL = {"agents": 32, "conversations": 48, "turns": 20, "pool_tokens": 3520, "host_tokens": 16_384}
TOY = {"agents": 16, "conversations": 16, "turns": 10, "pool_tokens": 2048, "host_tokens": 6144}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seed", type=int, default=0, help="of the conversations")
    parser.add_argument("--router-flags", default=ROUTER_FLAGS, help="by default %(default)s")
    parser.add_argument("--peer-eviction", choices=("lru", "arc"), default="lru")
    parser.add_argument("--peer-options", type=json.loads, default={}, help="JSON, for a peer's connector")
    arguments = arguments_for(parser, TABLES, FULL, TOY)
    with tempfile.TemporaryDirectory() as folder:
        words = words_of(small_model(folder))
        for name in arguments.tables:
            print_table(name, TABLES[name](arguments, folder, words))


if __name__ == "__main__":
    main()
