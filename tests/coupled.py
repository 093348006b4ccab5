"""The checking engine with a real collective in each pass, for `--engine coupled:load --expert-parallel`.

A prompt's first token can make it raise before the collective, hang there, or find logits that are not finite after it.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from kvtide.errors import NotFiniteError
from kvtide_service.actors.hosting import load_engine

RAISES_ONCE, HANGS_ONCE, NOT_FINITE = 1, 2, 3
CANNOT_LOAD_ONCE = "cannot-load"  # a file in the model's folder
STEP_S = 0.005


def load(model, dtype, device):
    def first_time(name):
        is_first = not Path(model, name).exists()
        Path(model, name).touch()
        return is_first

    if dist.get_rank() == 1 and Path(model, CANNOT_LOAD_ONCE).exists() and first_time("failed to load"):
        raise MemoryError("out of memory")

    def build(pool):
        hosted, passes = load_engine("checking", model, dtype, device)(pool), torch.zeros(1)

        def forward_empty():
            total = passes.add_(1).clone()
            dist.all_reduce(total)
            if total != passes * dist.get_world_size():
                os.abort()
            Path(model, f"passes-{os.getpid()}").write_bytes(bytes(int(passes)))
            time.sleep(STEP_S)

        def forward(batch):
            firsts = batch.history[batch.rows, 0]
            if RAISES_ONCE in firsts and first_time("raised"):
                raise MemoryError("out of memory")
            if HANGS_ONCE in firsts and first_time("hung"):
                time.sleep(1000)
            forward_empty()
            if NOT_FINITE in firsts:
                raise NotFiniteError("its logits are not finite")
            return hosted.engine.forward(batch)

        own_experts = b"%d" % dist.get_rank()
        return hosted._replace(
            engine=SimpleNamespace(forward=forward), identity=own_experts, forward_empty=forward_empty
        )

    return build
