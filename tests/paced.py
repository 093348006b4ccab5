"""The checking engine at a real engine's pace, for `--engine paced:load`. On its own it outruns any arrivals."""

import time
from types import SimpleNamespace

from kvtide_service.actors.hosting import load_engine

STEP_S = 0.015


def load(model, dtype, device):
    def build(pool):
        hosted = load_engine("checking", model, dtype, device)(pool)
        return hosted._replace(
            engine=SimpleNamespace(forward=lambda batch: time.sleep(STEP_S) or hosted.engine.forward(batch))
        )

    return build
