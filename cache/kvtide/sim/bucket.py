"""A simulated object store under the real code of `--store`, and the driver of a coordinator's syncs with it."""

import errno
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kvtide.core.coordinator.store_epochs import StoreEpochs
from kvtide.core.host.tier import DRIVER, Tick
from kvtide.core.protocol.store import Proposal, SharedKeys
from kvtide.memory.store.epoch_log import EpochLog
from kvtide.memory.vectors import scatter
from kvtide.sim.cluster import Cluster
from kvtide.sim.faults import FaultyWorld

TICK_S = 0.5
LATE_S = 2.0


class SimBucket:
    """A `Bucket`, as one service reaches it. `objects` are shared with the other services."""

    def __init__(self, world: FaultyWorld, objects: dict[str, bytes], skew_s: float) -> None:
        self.refuses = 0.0  # the chance that a request fails. One that writes may have done so all the same
        self.before_create: Callable[[], None] = lambda: None
        self._world = world
        self._objects = objects
        self._skew_s = skew_s

    def wall_s(self) -> float:
        return 1000 + self._world.clock.now_s + self._skew_s

    def monotonic_s(self) -> float:
        return self._world.clock.now_s

    def get(self, name: str, span: range | None = None) -> memoryview:
        self._request()
        if name not in self._objects:
            raise FileNotFoundError
        return memoryview(self._objects[name])[slice(span.start, span.stop) if span else slice(None)]

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> bool:
        return scatter(self.get(name)[start:], buffers) == len(buffers)

    def put(self, name: str, data: bytes | memoryview, *, if_absent: bool = False) -> None:
        self._request()
        if if_absent:
            self.before_create()
            if name in self._objects:
                raise FileExistsError
        self._objects[name] = bytes(data)
        self._request()

    def names(self, folder: str, after: str | None = None) -> Iterator[str]:
        self._request()
        return iter([name for name in self._objects if name.startswith(f"{folder}/") and name > (after or "")])

    def delete(self, name: str) -> None:
        self._request()
        self._objects.pop(name, None)

    def _request(self) -> None:
        if self._world.chance(self.refuses):
            raise OSError(errno.EIO, "503 Service Unavailable")


class StoreDriver:
    """Ticks a cluster's host tiers, and syncs the epochs of whichever coordinator it has, until it is stopped."""

    def __init__(self, cluster: Cluster, bucket: SimBucket, on_attempt: Callable[[], None]) -> None:
        self.stopped = False
        self._cluster = cluster
        self._bucket = bucket
        self._on_attempt = on_attempt
        self._epochs: StoreEpochs | None = None
        self._syncing = False
        self._tick()

    def sync(self) -> None:
        """Sync the epochs with the store now, and give the coordinator the result after a delay."""
        cluster = self._cluster
        store = self._cluster.coordinator.store
        assert store
        if store.epochs is not self._epochs:
            self._epochs = store.epochs
            self._log = EpochLog(self._bucket)
            self._syncing = False
        if self._syncing:
            return
        self._syncing = True
        proposal = store.epochs.proposal()
        result: SharedKeys | OSError | None
        try:
            result = self._log.sync(proposal)
        except OSError as error:
            result = error
        if (delay_s := cluster.world.io_s()) > LATE_S:
            cluster.clock.after(LATE_S, partial(self._failed, store.epochs, "it is late"))
        cluster.clock.after(delay_s, partial(self._ended, store.epochs, proposal, result, cluster.clock.now_s))

    def _tick(self) -> None:
        if not self.stopped:
            self.sync()
            for node in self._cluster.nodes:
                node.receive(DRIVER, [Tick()])
            self._cluster.clock.after(TICK_S, self._tick)

    def _ended(
        self, epochs: StoreEpochs, proposal: Proposal, result: SharedKeys | OSError | None, began_s: float
    ) -> None:
        if epochs is self._epochs:
            self._syncing = False
        if isinstance(result, OSError):
            self._failed(epochs, str(result))
        elif self._is_alive(epochs):
            epochs.synced(proposal, result, began_s, self._cluster.clock.now_s)
            self._attempted()

    def _failed(self, epochs: StoreEpochs, cause: str) -> None:
        if self._is_alive(epochs):
            epochs.failed(cause, self._cluster.clock.now_s)
            self._attempted()

    def _is_alive(self, epochs: StoreEpochs) -> bool:
        store = self._cluster.coordinator.store
        return store is not None and store.epochs is epochs

    def _attempted(self) -> None:
        self._on_attempt()
        self._cluster.poll_soon()
