"""Sequences leave a real Ray node with their KV. The engine counts every token that it is made to compute."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import answer, prompt, serve, small_model, until
from two_nodes import two_nodes

pytestmark = pytest.mark.recovery

CONTEXT = 4096
NEW = 1200  # two minutes' worth while the engine is slow, so every stream outlasts both drains
PATIENCE_S = 120


class Stream:
    def __init__(self, kv, threads, tokens, **options):
        self.prompt, self.tokens = tokens, []
        self.done = threads.submit(self._read, kv.stream(tokens, NEW, **options))

    def _read(self, stream):
        for event in stream:
            self.tokens += event.tokens
        return event.result


def computed_tokens(model):
    """Without the one that each rank runs when it starts."""
    return sum(sum(map(int, file.read_text().split())) - 1 for file in model.glob("steps-*"))


def test_drains_under_load_recompute_no_token_and_change_no_answer(tmp_path):
    """The operator drains the head, and then the worker gets a SIGTERM. So every sequence is on a node that goes."""
    model, env = small_model(tmp_path), os.environ | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(PATIENCE_S)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    flags = "--engine", "paced:load_counted", "--device", "cpu", "--model", model, "--drain-s", PATIENCE_S
    flags += "--metrics-listen", "127.0.0.1:0"
    sizes = "--device-tokens", 8 * CONTEXT, "--block-size", 16, "--host-size", "4MiB"
    with (
        two_nodes(env=env) as cluster,
        ThreadPoolExecutor(16) as threads,
        serve(*flags, *sizes, "--ray-address", cluster.address, "--nodes", 2, env=cluster.env) as served,
    ):
        kv, (head, worker), hot = served.client, cluster.nodes, prompt(100, 513)
        kv.generate(hot, 1)
        (model / "slow").touch()
        streams = [Stream(kv, threads, prompt(seed, 5 + 111 * seed), request_id=str(seed)) for seed in range(6)]
        streams.append(shifted := Stream(kv, threads, prompt(6, CONTEXT - 3), shift_keep=4))
        until(lambda: all(len(stream.tokens) > 8 for stream in streams), PATIENCE_S)
        kv.suspend("1")
        kv.suspend("2")

        kv.drain(head)
        streams.append(Stream(kv, threads, prompt(7, 50)))
        until(lambda: head in kv.status().drained_nodes and streams[-1].tokens, PATIENCE_S)
        kv.drain(head, undo=True)
        until(lambda: sum(bool(rank.grant_bytes) for rank in kv.status().ranks) == 2, PATIENCE_S)
        moves = served.metric("moves_total")
        cluster.terminate_node(worker)
        assert moves > 0 and served.metric("moves_total") == moves + len(streams)
        assert [rank.node for rank in kv.status().ranks] == [head] and not kv.status().faults

        (model / "slow").unlink()
        kv.resume("1")
        kv.resume("2")
        results = [stream.done.result() for stream in streams]
        needed = (len(one.prompt) - result.cached.total + NEW - 1 for one, result in zip(streams, results, strict=True))
        assert computed_tokens(model) == len(hot) + sum(needed)
        assert all(stream.tokens == answer(stream.prompt, NEW) for stream in streams if stream is not shifted)
        assert shifted.tokens == kv.generate(shifted.prompt, NEW, shift_keep=4).tokens
        assert kv.generate(hot, 1).cached.host == 512
        served.wait_idle()
        assert "Traceback" not in served.log
