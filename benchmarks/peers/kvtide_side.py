"""kvtide's core, with no engine and no host tier behind it."""

from time import thread_time_ns

import numpy as np
from side import MAX_NEW_TOKENS, MAX_SEQ_LEN, SAMPLED_TOKEN, STOP_TOKEN, VOCAB, obey, prompts

from kvtide.core.batch import Sampled
from kvtide.core.config import RankConfig
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import model_key, root_key
from kvtide.core.protocol.request import new_request
from kvtide.core.rank.scheduler import Rank
from kvtide.layout.groups import Group, Layout
from kvtide_service.client.requests import packed


def layout_of(block_size):
    return Layout((Group("full", (0,), 1, 64),), block_size, "bf16", MAX_SEQ_LEN, VOCAB)


class Kvtide:
    def __init__(self, block_size, pool_tokens, max_new_tokens=1, max_batch_size=512, overlap=False):
        layout = self._layout = layout_of(block_size)
        pool_bytes = pool_tokens * layout.bytes_per_token
        limits = {"max_batch_size": max_batch_size, "max_prefill_tokens": 4 * MAX_SEQ_LEN}
        config = RankConfig(layout, pool_bytes, async_scheduling=overlap, **limits)
        self.rank, self.coordinator = Rank(config, 1), Coordinator(CoordinatorConfig(1 << 30), 1)
        self.model = self.coordinator.serve("model", config.footprint)
        self.coordinator.add_rank(self.model, 0, 1, "node", config.max_tokens)
        self._model, self._max_new_tokens = model_key(layout, b""), max_new_tokens

    def request(self, prompt):
        handle, tokens = next(self.coordinator.handles), np.frombuffer(packed(prompt), np.uint32)
        root = root_key(self._model)
        return new_request(handle, tokens, self._max_new_tokens, root, self._layout.block_size, reuse=True)

    def submit(self, prompt):
        entry = RequestState(self.request(prompt)._replace(stop_tokens=(STOP_TOKEN,)), 0.0)
        if refusal := self.model.submit(entry):
            raise RuntimeError(refusal.message)
        return entry

    def cache(self, prompt):
        """The calls that a rank makes for one request, without those that decide whether and when it runs."""
        request, cache = self.request(prompt), self.rank.cache
        sequences, pool = cache.tables, cache.pool
        onboarding = cache.look_up(request, 0)
        onboarding.search()
        sequence = cache.open(request, onboarding, len(prompt))
        rows = np.array([sequence.row])
        if sequences.grow(rows, sequences.footprint.blocks(len(prompt)) - sequences.allocated[rows], evict=True):
            raise RuntimeError("the pool is too small")
        sequences.advance(rows, sequences.length[rows])
        sequences.close(sequence)
        pool.take_effects()
        pool.take_changes()
        return onboarding.tokens

    def whole(self, prompt):
        entry = self.submit(prompt)
        self.turn()
        return entry.hit.device_tokens // self._layout.block_size * self._layout.block_size

    def turn(self):
        """What the service's shells do for one step, less the sockets."""
        for _, message in self.coordinator.poll(0.0).messages:
            self.rank.handle(message)
        actions = self.rank.schedule(0.0)
        self._report(actions.report)
        if batch := actions.batch:
            self.rank.commit(batch, _forward(batch))
            self._report(self.rank.poll().report)

    def step(self):
        start = thread_time_ns()
        batch = self.rank.schedule(0.0).batch
        spent, sampled = thread_time_ns() - start, _forward(batch)
        start = thread_time_ns()
        self.rank.commit(batch, sampled)
        return spent + thread_time_ns() - start

    def _report(self, report):
        if report:
            self.coordinator.handle(0, report, 0.0)


def _forward(batch):
    return Sampled(batch.samples.astype(np.int64), np.full(np.count_nonzero(batch.samples), SAMPLED_TOKEN, np.uint32))


def decoding_rank(block_size, sequences, tokens, overlap=False):
    kvtide = Kvtide(block_size, sequences * (tokens + MAX_NEW_TOKENS + block_size), MAX_NEW_TOKENS, overlap=overlap)
    for at in range(sequences):
        kvtide.submit(prompts(at, 1, tokens - at % block_size)[0])
    while (state := kvtide.rank.state()).running < sequences or state.prefill_tokens:
        kvtide.turn()
    return kvtide


def queued(block_size, pool_tokens, waiting, tokens):
    """A rank that runs one request a step, behind a queue that stays this long."""
    kvtide = Kvtide(block_size, pool_tokens, max_batch_size=1)
    for at in range(waiting):
        kvtide.submit(prompts((at, 2), 1, tokens)[0])

    def serve(prompt):
        kvtide.submit(prompt)
        while len(kvtide.model.entries) > waiting:
            kvtide.turn()

    return serve


if __name__ == "__main__":
    obey(
        cache=lambda *sizes: Kvtide(*sizes).cache,
        whole=lambda *sizes: Kvtide(*sizes).whole,
        decoding=lambda *sizes: decoding_rank(*sizes).step,
        queued=queued,
    )
