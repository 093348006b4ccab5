"""vLLM with the connector beside vLLM without it: time to the first token of a hit, and what a miss costs.

python benchmarks/connector.py [--small] [--rounds N]

It needs .venv-vllm, which `make test-engines` installs. Both servers are up at once and take turns with the same
prompts, so that each ratio is of two requests that met the same machine. What a reset adds is left out, and
benchmarks/weights_digest.py measures that.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack

import numpy as np
from peers.vllm_server import OWN_PROCESS, SMOLLM2, Server
from tables import print_table

from kvtide_service import Client
from service import serving

NEW_TOKENS = 8
WARM_UP = 2


def small_model(folder):
    """Two narrow layers of random weights. Its steps are as short as a GPU's, so they hide no overhead."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=49_152, **shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


def timed(server, prompt):
    """Milliseconds to the first token, to the last, and of the server's CPU time."""
    cpu_s, start = server.cpu_s(), time.perf_counter()
    with server.open(prompt, NEW_TOKENS, stream=True) as stream:
        times = [time.perf_counter() - start for line in stream if line.startswith(b"data: {")]
    return 1000 * times[0], 1000 * times[-1], 1000 * (server.cpu_s() - cpu_s)


def overhead(ours, theirs):
    """The median of the pairs' ratios, and its 95% interval by the bootstrap."""
    extra = ours / theirs - 1
    medians = np.median(np.random.default_rng(0).choice(extra, (2000, len(extra))), axis=1)
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(np.median(extra), *np.percentile(medians, [2.5, 97.5]))


def measure(kv, plain, connected, lengths, rounds):
    random = np.random.default_rng(0)
    firsts = "first token, ms: no connector", "miss", "hit", "CPU ms, no connector"
    yield "prompt", *firsts, "a miss adds: to the first token", "to the last", "to the CPU time"
    for length in lengths:
        found, hits = {plain: [], connected: [], "hit": []}, kv.status().cache.hit_tokens["host"]
        for turn in range(WARM_UP + rounds):
            prompt = random.integers(1000, 40_000, length + 1).tolist()
            for server in (plain, connected)[:: 1 if turn % 2 else -1]:
                found[server].append(timed(server, prompt))
            connected.forget()
            # The step after a reset takes the digest of the weights. A hit after an eviction does not pay for one.
            connected.generate(prompt[:1], 1)
            found["hit"].append(timed(connected, prompt))
        time.sleep(1)
        assert kv.status().cache.hit_tokens["host"] - hits == (WARM_UP + rounds) * length, "not every hit was one"
        theirs, miss, hit = (np.array(times[WARM_UP:]).T for times in found.values())
        medians = (f"{np.median(times[0]):,.1f}" for times in (theirs, miss, hit))
        yield f"{length + 1:,}", *medians, f"{np.median(theirs[2]):,.1f}", *map(overhead, miss, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help=small_model.__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    arguments, socket = parser.parse_args(), f"kvtide-benchmark-{time.time_ns()}"
    with ExitStack() as stack:
        model = small_model(stack.enter_context(tempfile.TemporaryDirectory())) if arguments.small else SMOLLM2
        address = stack.enter_context(serving("--engine", "none", "--socket", socket, "--host-size", "1GiB"))
        servers = [stack.enter_context(Server(name, *OWN_PROCESS, model=model)) for name in (None, socket)]
        kv = stack.enter_context(Client(address))
        plain, connected = (server.wait_ready() for server in servers)
        kv.wait_ready()
        print_table("connector", measure(kv, plain, connected, (128, 512), arguments.rounds))


if __name__ == "__main__":
    main()
