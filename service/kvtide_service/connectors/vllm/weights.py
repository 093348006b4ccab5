"""What one of vLLM's workers knows of the weights that its KV depends on."""

from collections.abc import Callable

from torch import nn
from torch._C._distributed_c10d import Store

from kvtide.core.pages.keys import Key, digest
from kvtide_service.connectors.parameters import parameters_digest

PENDING = b"pending"  # a worker's weights have been touched, and it has yet to take their digest
UNKNOWN = b"unknown"  # it cannot read them
TOUCHES = "kvtide/touches"


class WorkerWeights:
    """DP ranks that share experts have a scheduler each, and one's update changes the KV of all.

    So their workers keep their digests in the store of their process group, beside a count of the times that any was
    touched. A worker whose KV depends on no other scheduler's has a store of its own.
    """

    loads_in_this_process = 0

    def __init__(self, models: Callable[[], list[nn.Module]], store: Store, rank: int, ranks: int) -> None:
        self._models, self._store = models, store
        self._slots = [f"kvtide/digest/{other}" for other in range(ranks)]
        self._slot = self._slots[rank]
        self._known_at = -1  # the count of touches at the last digest
        self.touch()

    @property
    def current(self) -> bool:
        """Whether the scheduler's last digest still holds."""
        return self._store.add(TOUCHES, 0) == self._known_at

    def touch(self) -> None:
        self.pending = True
        self._store.set(self._slot, PENDING)  # type: ignore[arg-type]
        self._store.add(TOUCHES, 1)

    def loading(self) -> None:
        WorkerWeights.loads_in_this_process += 1
        self.touch()

    def publish(self) -> None:
        """Take this worker's digest, if it has been touched since the last."""
        if self.pending:
            self.pending = False
            self._store.set(self._slot, parameters_digest(self._models()) or UNKNOWN)  # type: ignore[arg-type]

    def digest(self) -> Key:
        """Of all the workers in the store, or PENDING, or UNKNOWN."""
        self.publish()
        touches = self._store.add(TOUCHES, 0)
        parts = [self._store.get(slot) for slot in self._slots]
        if PENDING in parts:
            return PENDING
        self._known_at = touches
        return UNKNOWN if UNKNOWN in parts else digest(*parts)
