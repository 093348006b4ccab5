"""A rank passes on the logprobs of exactly the tokens that it passes on."""

from collections import defaultdict

import numpy as np
import pytest

from kvtide.core.batch import Sampling
from kvtide.engines.checking import expected_logprobs, expected_tokens
from simulated import LAYOUT, Sim, tokens


class Asking(Sim):
    top = None

    def __init__(self, *arguments, **settings):
        self.logprobs = defaultdict(bytes)
        super().__init__(*arguments, **settings)

    def request(self, *arguments):
        return super().request(*arguments)._replace(sampling=Sampling(logprobs=self.top))

    def _output(self, output):
        super()._output(output)
        for handle, data in output.logprobs or ():
            self.logprobs[handle] += data


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_each_request_gets_what_it_asks_for_through_chunks_stops_and_suspensions(async_scheduling, drafts):
    sim = Asking(256, 4096, async_scheduling=async_scheduling, draft_tokens=drafts, max_prefill_tokens=16)
    tops = [None, 0, 20, 3] * 3
    clients = []
    for seed, top in enumerate(tops):
        sim.top = top
        stop = expected_tokens(tokens(seed, 20), 100, LAYOUT.vocab_size)[70 + seed]
        clients.append(sim.submit(tokens(seed, 20), 100, stops=(stop,)))
    sim.calm()
    assert sim.total("suspensions")
    for client, top in zip(clients, tops, strict=True):
        wanted = expected_logprobs(np.array(client.tokens, np.uint32), LAYOUT.vocab_size)
        assert sim.logprobs[client.request.handle] == (b"" if top is None else wanted[:, : 1 + top].tobytes())

    sim.top = None
    sim.submit(tokens(0, 20), 9)
    sim.until(lambda: sim.cluster.ranks[0].batch)
    assert not sim.cluster.ranks[0].batch.wants_logprobs
