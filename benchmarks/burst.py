"""A burst of requests at two vLLMs whose pools are too small for it: round robin beside `kvtide gateway`.

python benchmarks/burst.py [--smollm2] [--rounds N] [--host-size SIZE]

It needs .venv-vllm, which `make test-engines` installs. Both ways use the same two engines, which have the connector,
and take turns. Steps, preemptions and recomputed tokens are counted in the engines' workers.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np
from connector import small_model
from peers.vllm_server import SMOLLM2, Server, call, free_port
from tables import arguments_for, print_table

from kvtide_service import Client
from service import serving

REQUESTS, PROMPT_TOKENS = 40, 128
POOL_TOKENS, BLOCK = 2048, 16
END_TOKEN = 2
FLAGS = "--num-gpu-blocks-override", str(POOL_TOKENS // BLOCK + 1), "--served-model-name", "model"
FLAGS += "--worker-extension-cls", "vllm_counted.Tracing"
COMMON = {"model": "model", "temperature": 0, "stream": True}


def of_one_length(random):
    return [{"max_tokens": 160, "ignore_eos": True}] * REQUESTS


def stopping_early(random):
    """Each asks for 1,024 tokens, and gives a stop token after 120 or so."""
    lengths = random.lognormal(np.log(100), 0.6, REQUESTS).clip(8, 512).astype(int).tolist()
    stop = {"max_tokens": 1024, "stop_token_ids": [END_TOKEN], "logit_bias": {END_TOKEN: 100}}
    return [stop | {"min_tokens": length} for length in lengths]


TABLES = {"burst": of_one_length, "early": stopping_early}


class Outcome(NamedTuple):
    steps: int  # of both engines
    busiest_steps: int
    first_token_steps: float  # the median, counted from its engine's first step
    first_token_s: float
    seconds: float
    preemptions: int
    most_recomputed: int  # tokens, after one preemption


def first_token_s(address, body):
    start_s = time.perf_counter()
    with call(f"{address}/v1/completions", body) as stream:
        events = [(time.perf_counter(), line) for line in stream if line.startswith(b"data: {")]
    assert json.loads(events[-1][1][6:])["choices"][0]["finish_reason"], events[-1]
    return events[0][0] - start_s


def take_trace(server):
    return server.post("/collective_rpc", method="take_trace")["results"][0]


def by_request(steps):
    """Each request's steps: the step's number, and the request's first position and tokens in it."""
    requests = {}
    for number, step in enumerate(steps, 1):
        for name, start, tokens in step:
            requests.setdefault(name, []).append((number, start, tokens))
    return requests.values()


def run(addresses, servers, bodies):
    """Send the requests to these addresses in turn, all at once."""
    first_token_s(addresses[0], COMMON | {"prompt": [1], "max_tokens": 1})  # a new gateway loads its tokenizer
    for server in servers:
        take_trace(server)
        server.generate([1], 1)  # after any call of a worker, the next step takes the digest of its weights
    preemptions = -sum(server.metric("vllm:num_preemptions_total") for server in servers)
    start_s = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as threads:
        waits_s = list(threads.map(first_token_s, cycle(addresses), bodies))
    seconds = time.perf_counter() - start_s
    preemptions += sum(server.metric("vllm:num_preemptions_total") for server in servers)
    traces = [take_trace(server)[1:] for server in servers]
    requests = [steps for trace in traces for steps in by_request(trace)]
    firsts = [next(number for number, start, tokens in steps if start + tokens >= PROMPT_TOKENS) for steps in requests]
    recomputed = max(
        start + tokens - later for steps in requests for (_, start, tokens), (_, later, _) in pairwise(steps)
    )
    steps = list(map(len, traces))
    return Outcome(sum(steps), max(steps), np.median(firsts), np.median(waits_s), seconds, preemptions, recomputed)


def compare(ways, servers, workload, rounds, random):
    """Both ways get answers of the same lengths, and new prompts. Figures are means over the rounds."""
    outcomes = {name: [] for name in ways}
    for turn in range(rounds):
        answers = workload(np.random.default_rng(turn))
        for name in list(ways)[:: -1 if turn % 2 else 1]:
            prompts = random.integers(1000, 40_000, (REQUESTS, PROMPT_TOKENS)).tolist()
            bodies = [COMMON | answer | {"prompt": prompt} for prompt, answer in zip(prompts, answers, strict=True)]
            outcomes[name].append(run(ways[name], servers, bodies))
    headings = "steps", "of the busier engine", "median first token, steps", "s", "all answered, s", "preemptions"
    yield "", *headings, "most tokens that one recomputed"
    means = {name: np.mean(runs, axis=0)[:-1] for name, runs in outcomes.items()}
    for name, runs in outcomes.items():
        yield name, *(f"{mean:,.4g}" for mean in means[name]), max(one.most_recomputed for one in runs)
    theirs, ours = means.values()
    yield "ratio", *(f"{ratio:.3f}" for ratio in ours[:-1] / theirs[:-1]), "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smollm2", action="store_true", help="in place of two narrow layers of random weights")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--host-size", default="1GiB")
    arguments = arguments_for(parser, TABLES, {}, {"rounds": 1})
    socket, random = f"kvtide-benchmark-{time.time_ns()}", np.random.default_rng(0)
    with ExitStack() as stack:
        model = SMOLLM2 if arguments.smollm2 else small_model(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = f"127.0.0.1:{free_port()}"
        flags = "--engine", "none", "--socket", socket, "--host-size", arguments.host_size, "--gateway-listen", gateway
        kv = stack.enter_context(Client(stack.enter_context(serving(*flags))))
        servers = [stack.enter_context(Server(socket, *FLAGS, model=model)) for _ in range(2)]
        for server in servers:
            server.wait_ready()
        while sum(rank.up for rank in kv.status().ranks) < len(servers):
            time.sleep(0.1)
        ways = {"round robin": [server.address for server in servers], "gateway": [f"http://{gateway}"]}
        for name in arguments.tables:
            print_table(name, compare(ways, servers, TABLES[name], arguments.rounds, random))


if __name__ == "__main__":
    main()
