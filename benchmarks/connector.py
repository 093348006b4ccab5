"""vLLM's time to the first token: alone, with kvtide's connector, with its own offloading, and with LMCache.

python benchmarks/connector.py [--small] [--rounds N] [--ways NAME ...] [--own-process]

It needs .venv-vllm, which `make test-engines` installs, and for LMCache `benchmarks/peers/install.sh routed`. All the
servers are up at once and take turns with the same new prompts, for 8 tokens each: a miss, a hit in vLLM's own cache,
and a hit in host memory. The last follows a reset of vLLM's cache and a one-token request, so it leaves out the digest
of the weights that a reset costs, which benchmarks/weights_digest.py measures. Times are medians. What a way adds is
the median over pairs of requests with the same prompt, with its 95% interval.
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack

import numpy as np
from peers.vllm_connectors import lmcache, offloading
from peers.vllm_server import OWN_PROCESS, SMOLLM2, Server
from tables import print_table

from kvtide_service import Client
from service import serving

NEW_TOKENS = 8
WARM_UP = 2
HOST_BYTES = 1 << 30
PAUSE_S = 0.05  # before each request, so that the last one's stores have landed
WAYS = "kvtide", "offloading", "lmcache"


def small_model(folder):
    """Two narrow layers of random weights. Its steps are as short as a GPU's, so they hide no overhead."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=49_152, **shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


def timed(server, prompt, cached_tokens):
    """Milliseconds to the first token, to the last, and of the server's CPU time."""
    time.sleep(PAUSE_S)
    cpu_s, start = server.cpu_s(), time.perf_counter()
    with server.open(prompt, NEW_TOKENS, stream=True, stream_options={"include_usage": True}) as stream:
        events = [(time.perf_counter() - start, line[6:]) for line in stream if line.startswith(b"data: {")]
    cpu_s = server.cpu_s() - cpu_s
    (first_s, _), (last_s, _), (_, usage) = events[0], *events[-2:]
    found = json.loads(usage)["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [1000 * seconds if found == cached_tokens else np.nan for seconds in (first_s, last_s, cpu_s)]


def one_round(server, prompt, connected):
    """A miss, a hit in vLLM's own cache, and a hit in host memory. One that has turned out otherwise is NaN."""
    miss, own_hit = timed(server, prompt, 0), timed(server, prompt, len(prompt) - 1)
    time.sleep(PAUSE_S)
    server.forget()
    # The step after a reset takes the digest of the weights. A hit after an eviction does not pay for one.
    server.generate(prompt[:1], 1)
    return miss, own_hit, timed(server, prompt, len(prompt) - 1 if connected else 0)


def added(ours, theirs):
    """The median of the pairs' differences, and its 95% interval by the bootstrap."""
    extra = ours - theirs
    medians = np.nanmedian(np.random.default_rng(0).choice(extra, (2000, len(extra))), axis=1)
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(np.nanmedian(extra), *np.nanpercentile(medians, [2.5, 97.5]))


def measure(servers, lengths, rounds):
    random = np.random.default_rng(0)
    firsts = "first token, ms: miss", "hit in vLLM's cache", "hit in host memory"
    hits = "over a hit in vLLM alone: in vLLM's cache", "in host memory"
    yield (
        "prompt",
        "way",
        *firsts,
        *hits,
        "a miss adds: to the first token",
        "to the last",
        "to the CPU time",
        "left out",
    )
    for length in lengths:
        found = {name: [] for name in servers}
        for _ in range(WARM_UP + rounds):
            prompt = random.integers(1000, 40_000, length + 1).tolist()
            for name in random.permutation(list(servers)):
                found[name].append(one_round(servers[name], prompt, name != "alone"))
        times = {name: np.array(each[WARM_UP:]).transpose(1, 2, 0) for name, each in found.items()}
        plain_miss, plain_hit, _ = times.pop("alone")
        yield f"{length + 1:,}", "alone", *(f"{np.nanmedian(x[0]):,.1f}" for x in (plain_miss, plain_hit)), *[""] * 7
        for name, (miss, own_hit, host_hit) in times.items():
            medians = (f"{np.nanmedian(x[0]):,.1f}" for x in (miss, own_hit, host_hit))
            over_hit = (added(x[0], plain_hit[0]) for x in (own_hit, host_hit))
            left_out = np.isnan(times[name][:, 0]).sum()
            yield f"{length + 1:,}", name, *medians, *over_hit, *map(added, miss, plain_miss), f"{left_out}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help=small_model.__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="beside vLLM alone")
    parser.add_argument("--own-process", action="store_true", help="for the worker, as with several GPUs")
    parser.add_argument("--lmcache-chunk", type=int, default=128, help="tokens. By default the most that hits in full")
    arguments, socket = parser.parse_args(), f"kvtide-benchmark-{time.time_ns()}"
    with ExitStack() as stack:
        model = small_model(stack.enter_context(tempfile.TemporaryDirectory())) if arguments.small else SMOLLM2

        def serve(socket, *flags):
            return stack.enter_context(Server(socket, *flags, *OWN_PROCESS * arguments.own_process, model=model))

        servers = {"alone": serve(None)}
        if "offloading" in arguments.ways:
            servers["offloading"] = serve(None, *offloading(HOST_BYTES))
        if "kvtide" in arguments.ways:
            address = stack.enter_context(serving("--engine", "none", "--socket", socket, "--host-size", HOST_BYTES))
            servers["kvtide"] = serve(socket)
            stack.enter_context(Client(address)).wait_ready(timeout=600)
        if "lmcache" in arguments.ways:  # last, since it changes the path
            servers["lmcache"] = serve(None, *lmcache(stack, HOST_BYTES, chunk_tokens=arguments.lmcache_chunk))
        for server in servers.values():
            server.wait_ready()
        print_table("connector", measure(servers, (128, 512), arguments.rounds))


if __name__ == "__main__":
    main()
