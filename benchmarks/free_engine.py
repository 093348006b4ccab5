"""An engine that computes nothing, for `kvtide serve --engine free_engine:load`.

A prompt's first token is the milliseconds from one step to the next. Each generated token is the time of its step.
"""

import time

import numpy as np

from kvtide.core.batch import Sampled

VOCAB = 1 << 24
TICKS_PER_MS = 10


def ticks():
    return time.monotonic_ns() * TICKS_PER_MS // 1_000_000 % VOCAB


class FreeEngine:
    def __init__(self):
        self._due_s = 0.0

    def forward(self, batch):
        now_s = time.monotonic()
        self._due_s = max(now_s, self._due_s + int(batch.history[batch.rows[0], 0]) / 1e3)
        time.sleep(self._due_s - now_s)
        return Sampled(batch.samples.astype(np.int64), np.full(np.count_nonzero(batch.samples), ticks(), np.uint32))


def load(model, dtype, device):
    from kvtide_service.actors.hosting import Hosted  # brings torch, which the benchmark's client does without

    return lambda pool: Hosted(FreeEngine(), lambda effect: None, b"free")
