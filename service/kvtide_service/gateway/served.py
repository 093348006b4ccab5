"""The gateway's cached list of the service's models."""

import time
from collections.abc import Sequence

from kvtide_proto.v1 import coordinator_pb2 as pb

UNLISTED_S = 60.0  # how long an unlisted model is kept, since a new coordinator may not know its engines yet


class ServedModels:
    """The models by name. One whose engines the service has lost keeps its description: they may still be serving."""

    def __init__(self) -> None:
        self.by_name: dict[str, pb.Description] = {}
        self.default: pb.Description | None = None  # for a request that names none
        self.engines: list[str] = []  # the addresses of all
        self._unlisted_s: dict[str, float] = {}  # since when

    def update(self, listed: Sequence[pb.Description]) -> None:
        now_s, models = time.monotonic(), {model.served_name: model for model in listed}
        with_ranks = [model for model in listed if has_ranks(model)]
        taken = {address for model in with_ranks for address in model.engines}
        self._unlisted_s = {name: self._unlisted_s.get(name, now_s) for name in self.by_name.keys() - models.keys()}
        for name, last in self.by_name.items():
            is_lost = not has_ranks(models[name]) if name in models else now_s - self._unlisted_s[name] < UNLISTED_S
            if is_lost and taken.isdisjoint(last.engines):
                models[name] = last
        self.by_name = models
        self.default = with_ranks[0] if len(with_ranks) == 1 else None
        self.engines = sorted({address for model in models.values() for address in model.engines})

    def with_engines(self, addresses: Sequence[str]) -> list[pb.Description]:
        return [model for model in self.by_name.values() if not set(addresses).isdisjoint(model.engines)]


def has_ranks(model: pb.Description) -> bool:
    return model.hosted or bool(model.engines)
