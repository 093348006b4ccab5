"""The checking engine at a real engine's pace, for `--engine paced:load`. On its own it outruns any arrivals."""

import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from kvtide_service.actors.hosting import load_engine


def _load(seconds_of, model, dtype, device):
    def build(pool):
        hosted = load_engine("checking", model, dtype, device)(pool)
        return hosted._replace(
            engine=SimpleNamespace(forward=lambda batch: time.sleep(seconds_of(batch)) or hosted.engine.forward(batch))
        )

    return build


load = partial(_load, lambda batch: 0.015)
load_for_prefills = partial(_load, lambda batch: 50e-6 * batch.counts.sum())


def load_counted(model, dtype, device):
    """It is slow while the model's folder has a file `slow`, and lists each step's tokens in a file there."""

    def seconds_of(batch):
        with Path(model, f"steps-{os.getpid()}").open("a") as file:
            print(batch.counts.sum(), file=file)
        return 0.1 * Path(model, "slow").exists()

    return _load(seconds_of, model, dtype, device)
