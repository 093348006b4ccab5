"""The checking engine, for `--engine failing:load`. A prompt's first token can make it raise once, or for good."""

from types import SimpleNamespace

from kvtide_service.actors.hosting import load_engine

RAISES, BREAKS = 1, 2


def load(model, dtype, device):
    def build(pool):
        hosted, broken = load_engine("checking", model, dtype, device)(pool), []

        def forward(batch):
            firsts = batch.history[batch.rows, 0]
            if broken or BREAKS in firsts:
                broken.append(True)
                raise RuntimeError("an illegal memory access")
            if RAISES in firsts:
                raise MemoryError("out of memory")
            return hosted.engine.forward(batch)

        return hosted._replace(engine=SimpleNamespace(forward=forward))

    return build
