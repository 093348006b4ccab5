"""One digest for the parameters of all of a server's workers, since each shard's KV depends on every shard."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

from torch import distributed

from kvtide.core.pages.keys import Key, digest

log = logging.getLogger(__name__)

TIMEOUT_S, POLL_S = 60.0, 0.002


class Workers:
    """The workers exchange digests through torch.distributed's store.

    A collective would deadlock a pipeline, whose first stage passes a message on only after it has handled it.
    """

    def __init__(self) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank, self._size = distributed.get_rank(), distributed.get_world_size()
        self._rounds = count()
        self._thread = ThreadPoolExecutor(1, "kvtide-digests")

    def combine(self, own: Key | None) -> "Future[Key | None]":
        """Every worker calls this equally often. The result is None if any has no digest, or does not call."""
        number = next(self._rounds)
        names = [f"kvtide/{number}/{rank}" for rank in range(self._size)]
        self._store.set(names[self._rank], own.hex() if own else "")
        return self._thread.submit(self._gather, names)

    def _gather(self, names: list[str]) -> Key | None:
        deadline_s = time.monotonic() + TIMEOUT_S
        while not self._store.check(names):  # its `wait` would block the other threads that use the store
            if time.monotonic() > deadline_s:
                log.warning("kvtide has no digest of some worker's parameters after %g s.", TIMEOUT_S)
                return None
            time.sleep(POLL_S)
        digests = self._store.multi_get(names)
        return digest(*digests) if all(digests) else None
