"""For how long streams stand still when a node is drained, beside starting its requests over on the other node.

python benchmarks/drain.py [--toy]

Two Ray nodes on this machine move real bytes over TCP. The engine computes nothing, and sleeps for as long as the
simulator's default GPU would take. To start over, the node's rank is killed. Each figure is the longest time between
two tokens of any of eight streams, as the median of three runs.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path
from threading import Event

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from tables import arguments_for, print_table

from kvtide.core.batch import Sampled
from kvtide.sim.world import CostModel
from serving import serve, until
from two_nodes import two_nodes

FULL = {"streams": 8, "prompts": (1024, 4096, 16384), "layers": 16, "rounds": 3}
TOY = {"streams": 2, "prompts": (64,), "layers": 1, "rounds": 1}
VOCAB = 1000
NEW = 2000
PATIENCE_S = 300


class SleepingEngine:
    def forward(self, batch):
        time.sleep(CostModel().duration_s(batch))
        return Sampled(batch.samples.astype(np.int64), np.zeros(np.count_nonzero(batch.samples), np.uint32))


def load(model, dtype, device):
    from kvtide_service.actors.hosting import Hosted  # brings torch, which the benchmark's client does without

    return lambda pool: Hosted(SleepingEngine(), lambda effect: None, b"sleeping")


def read(kv, prompt, times, stop):
    with closing(kv.stream(prompt, NEW, ignore_eos=True)) as stream:
        for _ in stream:
            times.append(time.monotonic())
            if stop.is_set():
                return


def longest_pause_s(kv, prompts, *, moves):
    """Return the longest time between two tokens of any stream, from when one of the nodes begins to go."""

    def all_have_run(since_s):
        return all(times and times[-1] > since_s for times in streams)

    until(lambda: sum(bool(rank.grant_bytes) for rank in kv.status().ranks) == 2, PATIENCE_S)
    streams, stop = [[] for _ in prompts], Event()
    with ThreadPoolExecutor(len(prompts)) as threads:
        readers = [threads.submit(read, kv, *each, stop) for each in zip(prompts, streams, strict=True)]
        try:
            until(lambda: all(len(times) > 4 for times in streams), PATIENCE_S)
            rank = max(kv.status().ranks, key=lambda rank: rank.running)
            firsts = [len(times) - 1 for times in streams]
            if moves:
                kv.drain(rank.node)
                until(lambda: rank.node in kv.status().drained_nodes, PATIENCE_S)
            else:
                os.kill(rank.pid, signal.SIGKILL)
                until(lambda: rank.pid not in [other.pid for other in kv.status().ranks])
            gone_s = time.monotonic()
            until(lambda: all_have_run(gone_s + 0.2), PATIENCE_S)
        finally:
            stop.set()
    for reader in readers:
        reader.result()
    kv.drain(rank.node, undo=True)
    kv.invalidate(salt="")
    return max(np.diff(times[first:]).max() for first, times in zip(firsts, streams, strict=True))


def pauses(arguments):
    config = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 8, "vocab_size": VOCAB}
    config |= {"num_hidden_layers": arguments.layers, "max_position_embeddings": 1 << 16, "dtype": "bfloat16"}
    token_bytes = 2048 * arguments.layers
    pool_tokens = arguments.streams * (max(arguments.prompts) + NEW + 64)
    random = np.random.default_rng(0)
    rows = [("prompt tokens", "MiB of KV a stream", "longest pause with a move, s", "starting over, s", "ratio")]
    with (
        tempfile.TemporaryDirectory() as model,
        two_nodes(env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as cluster,
    ):
        Path(model, "config.json").write_text(json.dumps(config))
        flags = "--model", model, "--engine", "drain:load", "--device", "cpu", "--drain-s", 60, "--nodes", 2
        flags += "--metrics-listen", "127.0.0.1:0"
        sizes = "--device-tokens", pool_tokens, "--host-size", 3 * pool_tokens * token_bytes // 4
        with (
            redirect_stdout(StringIO()),
            serve(*flags, *sizes, "--ray-address", cluster.address, env=cluster.env) as served,
        ):
            for tokens in arguments.prompts:
                found = {True: [], False: []}
                for moves in [True, False] * arguments.rounds:
                    prompts = random.integers(VOCAB, size=(arguments.streams, tokens)).tolist()
                    found[moves].append(longest_pause_s(served.client, prompts, moves=moves))
                moved_s, over_s = map(statistics.median, found.values())
                rows.append(
                    (tokens, tokens * token_bytes >> 20, f"{moved_s:.2f}", f"{over_s:.2f}", f"{over_s / moved_s:.1f}x")
                )
            assert served.metric("moves_total") and not served.metric("failed_moves_total")
    return rows


if __name__ == "__main__":
    chosen = arguments_for(argparse.ArgumentParser(description=__doc__), {"pauses": pauses}, FULL, TOY)
    print_table("pauses", pauses(chosen))
