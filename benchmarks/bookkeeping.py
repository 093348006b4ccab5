"""What kvtide's bookkeeping costs, beside vLLM's and SGLang's own classes. benchmarks/peers/install.sh installs those.

python benchmarks/bookkeeping.py [requests] [decode] [hosted] [scaling] [memory] [--peers vllm sglang] [--toy]

Each side runs in a process of its own, with no model. They take turns on the same random prompts, and a figure is the
median round's mean, in the thread's CPU time. A prompt is a Python list. The pool of a million tokens is full, so a
miss evicts. A hit is the same prompt again, and runs only its last token.

kvtide, cache   packing the list, chained SHA-256, look-up, and claiming, publishing and releasing pages
vLLM, cache     `Request` with its default SHA-256, and `get_computed_blocks`, `allocate_slots` and `free`
SGLang, cache   packing the list, and its default radix cache with the Rust core, which hashes nothing
kvtide, whole   a request for one token through `Coordinator` and `Rank`, without sockets. The rank has room for every
                request's cap, so admission has nothing to project
vLLM, whole     the same request through `Scheduler`, which does no placement

A round of `decode` is 64 steps of 512 sequences, so it includes handing out pages and hashing new blocks. `hosted` adds
the adapter to vLLM's model runner, and takes off the time of a stand-in for that runner.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
from bookkeeping_memory import bytes_per_block
from tables import arguments_for, print_table

ROOT = Path(__file__).resolve().parent.parent
PEERS = ["vllm", "sglang"]
BLOCK_SIZES = (16, 64)
QUIET = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1"}


class Side:
    """One of the scripts in peers/, running in its own environment."""

    def __init__(self, name, stack):
        python = Path(sys.executable) if name == "kvtide" else ROOT / f".venv-{name}/bin/python"
        if not python.exists():
            sys.exit(f"{python} is missing. Run benchmarks/peers/install.sh {name}, or leave it out of --peers.")
        command, pipe = [python, ROOT / f"benchmarks/peers/{name}_side.py"], subprocess.PIPE
        environment = os.environ | QUIET | {"OMP_NUM_THREADS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        self._process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))

    def __call__(self, *command):
        self._process.stdin.write(json.dumps(command).encode() + b"\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline() or sys.exit(f"{self._process.args[1]} has failed."))


def interleaved(rounds, measurements):
    """Each measurement's median. They take turns, so that a busy spell slows all alike."""
    results = [{name: measure(turn) for name, measure in measurements.items()} for turn in range(rounds)]
    return {name: np.median([result[name] for result in results], axis=0) for name in measurements}


def in_full_pool(side, name, maker, block_size, pool_tokens, tokens):
    side("make", name, maker, block_size, pool_tokens)
    side("fill", name, pool_tokens, tokens)
    return lambda turn: side("requests", name, turn, 16, tokens)


def requests(sides, sizes):
    subjects = [(name, "cache") for name in sides] + [(name, "whole") for name in sides if name != "sglang"]
    peers = [(name, maker) for name, maker in subjects if name != "kvtide"]
    yield (
        "tokens",
        "block",
        "",
        *(f"{name} {maker}" for name, maker in subjects),
        *(f"{n} / kvtide {m}" for n, m in peers),
    )
    for tokens in sizes.prompts:
        for block_size in BLOCK_SIZES:
            case = block_size, sizes.pool_tokens, tokens
            measurements = {(name, maker): in_full_pool(sides[name], maker, maker, *case) for name, maker in subjects}
            us = interleaved(sizes.rounds, measurements)
            for at, outcome in enumerate(["miss", "hit"]):
                ratios = (f"{us[name, maker][at] / us['kvtide', maker][at]:.2f}x" for name, maker in peers)
                yield f"{tokens:,}", block_size, outcome, *(f"{us[key][at]:,.0f}" for key in subjects), *ratios


def decode(sides, sizes):
    sides = {name: side for name, side in sides.items() if name != "sglang"}
    yield "context", "block", *sides, *(f"{name} / kvtide" for name in list(sides)[1:])
    for tokens in sizes.prompts:
        for block_size in BLOCK_SIZES:
            for side in sides.values():
                side("make", "step", "decoding", block_size, sizes.sequences, tokens)
            steps = {name: lambda _, side=side: side("steps", "step", 64) for name, side in sides.items()}
            us = [mean for (mean,) in interleaved(sizes.rounds // 3, steps).values()]
            yield f"{tokens:,}", block_size, *(f"{one:,.0f}" for one in us), *(f"{one / us[0]:.1f}x" for one in us[1:])


def hosted(sides, sizes):
    """A decode step under --engine vllm. Both schedulers run in vLLM's process, since the adapter imports vLLM."""
    yield "context", "block", "steps in flight", "kvtide and its adapter", "vllm", "kvtide / vllm"
    if not (side := sides.get("vllm")):
        return
    for tokens, block_size, overlap in product(sizes.prompts, BLOCK_SIZES, (False, True)):
        for maker in ("hosted", "decoding"):
            side("make", maker, maker, block_size, sizes.sequences, tokens, overlap)
        steps = {maker: lambda _, maker=maker: side("steps", maker, 64) for maker in ("hosted", "decoding")}
        (ours,), (theirs,) = interleaved(sizes.rounds // 3, steps).values()
        yield f"{tokens:,}", block_size, 2 if overlap else 1, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.3f}"


def scaling(sides, sizes):
    side, pool_tokens, tokens = sides["kvtide"], sizes.pool_tokens, sizes.prompts[0]

    def behind(waiting):
        side("make", waiting, "queued", 16, pool_tokens // 8, waiting, tokens)
        side("fill", waiting, pool_tokens // 8, tokens)
        return lambda turn: side("arrivals", waiting, turn, 16, tokens)

    yield "what grows", "from", "µs", "ten times as much, µs", "growth"
    pools = {size: in_full_pool(side, size, "whole", 16, size, tokens) for size in (pool_tokens, 10 * pool_tokens)}
    for outcome, small, large in zip(["miss", "hit"], *interleaved(sizes.rounds, pools).values(), strict=True):
        start = f"{pool_tokens // 16:,} blocks"
        yield f"pool and index, {outcome}", start, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}x"
    queues = {waiting: behind(waiting) for waiting in (sizes.waiting, 10 * sizes.waiting)}
    (small,), (large,) = interleaved(sizes.rounds, queues).values()
    yield "queue", f"{sizes.waiting:,} requests", f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}x"


def memory(sides, sizes):
    yield "tier", "blocks", "its pool", "the coordinator's directory", "both", "with the table of successors"
    for blocks in (sizes.pool_tokens // 28, sizes.pool_tokens // 20):  # a hash table's size goes in steps
        for tier, columns in bytes_per_block(blocks).items():
            yield tier, f"{blocks:,}", *(f"{size:.0f}" for size in columns)


TABLES = {"requests": requests, "decode": decode, "hosted": hosted, "scaling": scaling, "memory": memory}
FULL = {"prompts": (1024, 12288), "pool_tokens": 1 << 20, "sequences": 512, "waiting": 1000, "rounds": 15}
TOY = {"prompts": (128,), "pool_tokens": 1 << 12, "sequences": 8, "waiting": 10, "rounds": 3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = arguments_for(parser, TABLES, FULL, TOY)
    with ExitStack() as stack:
        sides = {name: Side(name, stack) for name in ["kvtide", *arguments.peers]}
        for name in arguments.tables:
            print_table(name, TABLES[name](sides, arguments))


if __name__ == "__main__":
    main()
