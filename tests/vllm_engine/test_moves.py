"""A sequence of vLLM's runner moves to another Ray node, and ends with the tokens of an undisturbed run."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benchmarks.peers.vllm_server import HERE

from connectors.tiny_models import VOCAB
from serving import until
from two_nodes import two_nodes
from vllm_engine.rig import V2, serve_vllm, tiny_gemma

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(V2, reason="a move does not depend on the runner")]

PROMPT, NEW = 37, 400


def test_a_drain_moves_a_sequence_with_sliding_windows(tmp_path):
    path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    prompt = np.random.default_rng(0).integers(VOCAB, size=PROMPT).tolist()
    with two_nodes(env=os.environ | {"PYTHONPATH": path}) as cluster, ThreadPoolExecutor() as threads:
        flags = "--ray-address", cluster.address, "--nodes", 2, "--device-tokens", 512, "--drain-s", 300
        with serve_vllm(tiny_gemma(tmp_path).folder, *flags, env=cluster.env) as served:
            kv = served.client
            stream = kv.stream(prompt, NEW, ignore_eos=True, request_id="moved", logprobs=0)
            first = next(stream)
            kv.suspend("moved")  # or it might end before the drain begins
            rest = threads.submit(list, stream)
            (source,) = until(lambda: [rank for rank in kv.status().ranks if rank.suspended])
            kv.drain(source.node)
            until(lambda: source.node in kv.status().drained_nodes, 300)
            kv.resume("moved")
            moved = rest.result()[-1].result
            (target,) = kv.status().ranks
            assert first.tokens and moved.rank == target.rank != source.rank
            assert target.counters["onboard_bytes"] and not target.counters["recomputed_tokens"]
            assert not target.counters["prefill_tokens"]
            undisturbed = kv.generate(prompt, NEW, ignore_eos=True, salt="other", logprobs=0)
            assert moved.tokens == undisturbed.tokens
            assert moved.logprobs == pytest.approx(undisturbed.logprobs, abs=1e-4)
