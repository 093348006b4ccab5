"""The real service, from a client's side.

python benchmarks/service.py [admit] [leases] [streams] [calls] [batching] [--toy]

Each table starts `kvtide serve`, with Ray and gRPC on loopback. The client shares the machine's cores with it.

admit      one `Admit` at a time for a new prompt of 1,024 tokens, in turn with an empty call to a bare gRPC server
leases     many callers take and release leases. Figures are for each CPU second of the coordinator's process
streams    four ranks run 512 sequences each, on free_engine.py, whose tokens say how late they are
calls      each call on a large input and on ten times as much, with so little KV that bookkeeping dominates
batching   16 prompts at once on one CPU rank, beside transformers' `generate` on one after another
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import uvloop
from free_engine import TICKS_PER_MS, VOCAB, ticks
from free_server import FreeServer
from peers.vllm_server import free_port
from tables import arguments_for, print_table, process_cpu_s

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, Client, Lease, Range

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Little KV a token, so that pools for thousands of streams are small.
NO_MODEL = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
POOL_TOKENS = 1_200_000
SETTLE_S = 0.003
LEASE_TOKENS, LEASE_VOCAB = 1024, 1 << 17


@contextmanager
def serving(*flags):
    with service_process(*flags) as (address, _):
        yield address


@contextmanager
def service_process(*flags):
    """Yields the address and the pid of a `kvtide serve` that can import the free engine."""
    command = [sys.executable, "-m", "kvtide_service", "serve", "--listen", "127.0.0.1:0", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, *map(str, flags)], stdout=log, stderr=log, env=environment)
        try:
            while not (listening := re.search(r"listening on ([\d.:]+)", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(said)
                time.sleep(0.1)
            yield listening[1], process.pid
        finally:
            process.terminate()
            process.wait()


@contextmanager
def serving_for_free(sizes):
    with tempfile.TemporaryDirectory() as folder:
        config = NO_MODEL | {"vocab_size": VOCAB, "max_position_embeddings": 1 << 20, "dtype": "bfloat16"}
        Path(folder, "config.json").write_text(json.dumps(config))
        room = "--ranks", sizes.ranks, "--device-tokens", POOL_TOKENS, "--host-size", "256MiB"
        with service_process("--model", folder, "--engine", "free_engine:load", *room) as service:
            yield service


def new_prompt(random, step_ms, tokens):
    return [step_ms, *random.integers(VOCAB, size=tokens - 1).tolist()]


def time_prompt_calls(kv, tokens):
    """Each call that takes a prompt, in an order that gives it something to do."""
    yield "Generate, a miss", lambda: kv.generate(tokens, 1)
    yield "Generate, a device hit", lambda: kv.generate(tokens, 1)
    yield "Lookup", lambda: kv.lookup(tokens)
    yield "Admit, Renew, Release", lambda: kv.release(kv.renew(kv.admit(tokens, 1)))
    yield "Retain", lambda: kv.retain(tokens, [Range(80, 1e-3)])
    yield "Offload", lambda: kv.offload(tokens)
    yield "Prefetch", lambda: kv.prefetch(tokens)
    parts = []
    yield "Export", lambda: parts.extend(kv.export_kv(tokens))
    yield "Invalidate", lambda: kv.invalidate(salt="")
    yield "Import", lambda: kv.import_kv(parts)
    yield "Generate, a host hit", lambda: kv.generate(tokens, 1)


def time_crowd_calls(kv, count):
    """Leases fill the ranks, so that a crowd of tiny requests waits."""
    leases = [kv.admit([0], POOL_TOKENS // 2, ttl=300) for _ in 2 * list(kv.status().ranks)]
    with ThreadPoolExecutor() as threads:
        crowd = threads.submit(kv.generate_n, [0] * 8, count, 4, request_id="crowd")
        while len(kv.status().waiting) < count and not crowd.done():
            time.sleep(0.1)
        yield "Status, with them waiting", kv.status
        yield "Suspend, Resume", lambda: (kv.suspend("crowd/1"), kv.resume("crowd/1"))
        kv.close()
        crowd.exception()
    with Client(kv.address) as other:
        for lease in leases:
            other.release(lease)
        yield "Generate, all at once", lambda: other.generate_n([0] * 8, count, 4)


def calls(address, sizes):
    random = np.random.default_rng(0)
    yield "call", "of", "ms", "ten times as many, ms", "growth"
    for work, unit, small, make in (
        (time_prompt_calls, "tokens", sizes.tokens, lambda count: new_prompt(random, 0, count)),
        (time_crowd_calls, "requests", sizes.crowd, int),
    ):
        times = defaultdict(lambda: defaultdict(list))
        for count in [small, 10 * small] * sizes.rounds:
            with Client(address) as kv:
                for name, call in work(kv, make(count)):
                    began_s = time.perf_counter()
                    call()
                    times[name][count].append(time.perf_counter() - began_s)
        for name, by_count in times.items():
            few_s, many_s = map(np.median, by_count.values())
            yield name, f"{small:,} {unit}", f"{few_s * 1e3:,.1f}", f"{many_s * 1e3:,.1f}", f"{many_s / few_s:.1f}x"


def _serve_nothing(pipe):
    async def nothing(request, context):
        return b""

    async def run():
        methods = {"Nothing": grpc.unary_unary_rpc_method_handler(nothing)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("empty", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(port)
        await server.wait_for_termination()

    uvloop.run(run())


@contextmanager
def serving_nothing():
    """Yields the address and the pid of a bare gRPC server, with one method that does nothing."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_serve_nothing, args=(theirs,), daemon=True)
    process.start()
    try:
        yield f"127.0.0.1:{ours.recv()}", process.pid
    finally:
        process.terminate()


def _timed(call, *arguments):
    time.sleep(SETTLE_S)  # so that each call finds its server idle
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def admit(address, sizes):
    random = np.random.default_rng(0)
    with Client(address) as client, serving_nothing() as (bare, _), grpc.insecure_channel(bare) as channel:
        nothing, times_s = channel.unary_unary("/empty/Nothing"), []
        for _ in range(sizes.admits):
            admit_s, lease = _timed(client.admit, new_prompt(random, 0, 1024), 256)
            client.release(lease)
            times_s.append((_timed(nothing, b"")[0], admit_s))
    yield "", "empty round trip, µs", "Admit, µs", "ratio"
    for name, percent in [("median", 50), ("90th percentile", 90)]:
        empty_us, admit_us = 1e6 * np.percentile(times_s, percent, axis=0)
        yield name, f"{empty_us:,.0f}", f"{admit_us:,.0f}", f"{admit_us / empty_us:.2f}x"


async def _lease_rates(address, pid, bare, bare_pid, sizes):
    """For each kind of pair of calls, how many pairs its server takes for a second of its process's CPU time."""
    random = np.random.default_rng(3)

    async def with_client(tokens):
        await client.release(await client.admit(tokens, 256))

    async def with_stub(tokens):
        request = pb.AdmitRequest(prompt=pb.Prompt(packed_tokens=tokens.tobytes()), max_new_tokens=256)
        await stub.Release(pb.LeaseId(lease_id=(await stub.Admit(request)).lease_id))

    async def twice(call, request, _):
        await call(request)
        await call(request)

    async def one_after_another(pair, prompts):
        for tokens in prompts:
            await pair(tokens)

    async def rate(pair, pid):
        prompts = random.integers(LEASE_VOCAB, size=(sizes.callers, sizes.leases, LEASE_TOKENS), dtype=np.uint32)
        began_s = process_cpu_s(pid)
        await asyncio.gather(*(one_after_another(pair, some) for some in prompts))
        return sizes.callers * sizes.leases / (process_cpu_s(pid) - began_s)

    connect = grpc.aio.insecure_channel
    async with AsyncClient(address) as client, connect(address) as channel, connect(bare) as bare_channel:
        stub = CoordinatorStub(channel)
        while sum(not rank.unavailable for rank in (await client.status()).ranks) < sizes.ranks:
            await asyncio.sleep(0.05)
        pairs = {
            "AsyncClient": (with_client, pid),
            "gRPC's stub": (with_stub, pid),
            "empty, AsyncClient": (partial(twice, client.release, Lease.of(pb.Lease())), pid),
            "empty": (partial(twice, stub.Release, pb.LeaseId()), pid),
            "bare": (partial(twice, bare_channel.unary_unary("/empty/Nothing"), b""), bare_pid),
        }
        rounds = [[await rate(*one) for one in pairs.values()] for _ in range(sizes.lease_rounds)]
    return dict(zip(pairs, np.median(rounds, axis=0), strict=True))


async def _beside_free_servers(socket, count, work):
    async with AsyncExitStack() as stack:
        for _ in range(count):
            await stack.enter_async_context(FreeServer(socket, free_port()).running())
        return await work


def leases(address, sizes):
    """Many callers each take a lease for a new prompt and release it. The gateway does that with `AsyncClient`.

    `AsyncClient` puts the calls on one MultiplexLeases stream, and gRPC's stub makes a unary call for each. An empty
    call is a Release of no lease, by the same caller. A bare server has only gRPC, and takes unary calls.
    """
    yield "ranks", "caller", "pairs a CPU second", "pairs of empty calls", "share", "on a bare server", "ratio"
    socket = f"kvtide-{secrets.token_hex(6)}"
    with serving_nothing() as bare:
        rates = {"hosted": sizes.run(_lease_rates(address, sizes.pid, *bare, sizes))}
        with service_process("--engine", "none", "--socket", socket, "--host-size", "64MiB") as service:
            work = _lease_rates(*service, *bare, sizes)
            rates["behind connectors"] = sizes.run(_beside_free_servers(socket, sizes.ranks, work))
    for ranks, by_kind in rates.items():
        bare_rate = by_kind["bare"]
        for caller, empty in ("AsyncClient", "empty, AsyncClient"), ("gRPC's stub", "empty"):
            rate, empty_rate = by_kind[caller], by_kind[empty]
            beside_empty = f"{empty_rate:,.0f}", f"{rate / empty_rate:.0%}"
            yield ranks, caller, f"{rate:,.0f}", *beside_empty, f"{bare_rate:,.0f}", f"{rate / bare_rate:.2f}x"


async def _stream_all(address, prompts, new_tokens):
    """For each stream, [tokens] the time of each token's step, and the time at which its reader had it."""

    async def read(prompt):
        made, seen = [], []
        async for event in client.stream(prompt, new_tokens):
            made += event.tokens
            seen += [ticks()] * len(event.tokens)
        return made, seen

    async with AsyncClient(address) as client:
        return await asyncio.gather(*map(read, prompts))


def streams(address, sizes):
    yield "a step every", "offered/s", "delivered/s", "median, ms", "99%, ms", "within 100 ms", "client's µs a token"
    random = np.random.default_rng(1)
    for step_ms, new_tokens in sizes.paces:
        prompts = [new_prompt(random, step_ms, 128) for _ in range(sizes.streams)]
        start, cpu_s = ticks(), time.process_time()
        times = sizes.run(_stream_all(address, prompts, new_tokens))
        cpu_s, times = time.process_time() - cpu_s, (np.array(times) - start) % VOCAB / TICKS_PER_MS
        made, seen = times[:, 0], times[:, 1]
        # The rate while every stream is under way, or over the whole run if there is no such time.
        first, last = seen[:, 0].max(), seen[:, -1].min()
        first, last = (first, last) if step_ms and first < last else (0, seen.max())
        rate, lags = 1e3 * np.count_nonzero((first < seen) & (seen <= last)) / (last - first), seen - made
        pace = (f"{step_ms} ms", f"{1e3 * sizes.streams / step_ms:,.0f}") if step_ms else ("no pause", "no limit")
        yield (
            *pace,
            f"{rate:,.0f}",
            *(f"{ms:.0f}" for ms in np.percentile(lags, [50, 99])),
            f"{(lags <= 100).mean():.1%}",
            f"{1e6 * cpu_s / lags.size:.1f}",
        )


async def _generate_all(address, prompts, new_tokens):
    async with AsyncClient(address) as client:
        results = await asyncio.gather(*(client.generate(prompt, new_tokens, ignore_eos=True) for prompt in prompts))
    return [result.tokens for result in results]


def batching(address, sizes):
    import torch
    from transformers import AutoModelForCausalLM

    def together(prompts):
        return sizes.run(_generate_all(address, prompts, sizes.new_tokens))

    def one_by_one(prompts):
        options = {"max_new_tokens": sizes.new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        inputs = [torch.tensor([prompt]) for prompt in prompts]
        outputs = [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in inputs]
        return [output[0, -sizes.new_tokens :].tolist() for output in outputs]

    def trial_s(threads):
        torch.set_num_threads(threads)
        return np.median([_timed(model, torch.tensor([[token]]))[0] for token in range(9)])

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    warm_up, prompts = np.random.default_rng(2).integers(model.config.vocab_size, size=(2, 16, 32)).tolist()
    together(warm_up)
    # On a busy machine torch's threads wait for each other, so the baseline gets whichever number serves it better.
    torch.set_num_threads(min([torch.get_num_threads(), 1], key=trial_s))
    yield "one by one, tokens/s", "kvtide, tokens/s", "ratio", "the same tokens"
    (theirs_s, theirs), (ours_s, ours) = _timed(one_by_one, prompts), _timed(together, prompts)
    rates = (f"{len(prompts) * sizes.new_tokens / spent_s:.1f}" for spent_s in (theirs_s, ours_s))
    yield *rates, f"{theirs_s / ours_s:.2f}x", "yes" if ours == theirs else "no"


TABLES = {"admit": admit, "leases": leases, "streams": streams, "calls": calls, "batching": batching}
FULL = {"ranks": 4, "admits": 500, "streams": 2048, "paces": [(45, 200), (20, 300), (0, 300)], "new_tokens": 32}
FULL |= {"tokens": 100_000, "crowd": 1000, "rounds": 3, "callers": 64, "leases": 25, "lease_rounds": 5}
TOY = {"ranks": 1, "admits": 5, "streams": 8, "paces": [(5, 20), (0, 20)], "new_tokens": 2}
TOY |= {"tokens": 100, "crowd": 2, "rounds": 1, "callers": 2, "leases": 2, "lease_rounds": 1}


def main():
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), TABLES, FULL, TOY)
    with asyncio.Runner() as runner:  # gRPC's late events need the loop that they were meant for
        arguments.run = runner.run
        if free := [name for name in arguments.tables if name != "batching"]:
            with serving_for_free(arguments) as (address, arguments.pid):
                for name in free:
                    print_table(name, TABLES[name](address, arguments))
        if "batching" in arguments.tables:
            with serving("--model", SMOLLM2, "--dtype", "fp32", "--ranks", 1, "--device-tokens", 8192) as address:
                print_table("batching", batching(address, arguments))


if __name__ == "__main__":
    main()
