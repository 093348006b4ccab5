"""What a host tier needs of the world. It makes the calls that block only through a `Job`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.host import Fetch, KeyState, Put
from kvtide.core.protocol.rank import Purge


class Page(NamedTuple):
    key: Key
    label: int
    data: memoryview


class StoredPage(NamedTuple):
    key: Key
    size: int
    label: int
    location: Any = None  # only the tier that has found the page reads this


class HostMemory(Protocol):
    """The arena, as `kvtide.memory.arena.Arena` describes it. All three methods block."""

    bytes: NDArray[np.uint8]

    def try_commit(self, slab: int) -> bool: ...
    def release(self, first_slab: int) -> None: ...
    def has_room(self) -> bool: ...


class LowerTier(Protocol):
    """A tier below the host tier, such as `kvtide.memory.disk.Disk`, which describes each method.

    To add one, implement this and add it to `lower_tiers` in `HostServer`. The host tier writes its cached pages to
    every lower tier, and loads from them in the order of that list.
    """

    counters: Counter[str]
    open_failure: str  # why it cannot be used at all, while it cannot
    write_failure: str  # why the last write of pages failed

    # These must not block.
    def __contains__(self, key: Any) -> bool: ...
    def find(self, key: Key) -> StoredPage | None: ...
    def usage(self) -> Usage: ...
    def take_changes(self, *, everything: bool = False) -> list[Change]: ...

    # These block, and may raise OSError. Reads run side by side, and the others one at a time.
    def read(self, pages: Sequence[StoredPage], slots: Sequence[memoryview | None]) -> list[bool]: ...
    def write(self, pages: Sequence[Page], still_pinned: Callable[[], bool]) -> None: ...
    def purge(self, purge: Purge) -> int: ...
    def save_key_state(self, key_state: KeyState) -> None: ...
    def repair(self) -> None: ...


class PeerStream(Protocol):
    """A connection to another host tier, as `PageStream` in the service describes it. Its methods raise OSError."""

    nixl_bytes: int  # of the pages received so far, those that NIXL has read

    def age_ns(self) -> int: ...  # the only one that does not block
    def send_message(self, message: object) -> None: ...
    def receive_request(self) -> Fetch | Put: ...
    def receive_sizes(self, keys: list[Key]) -> list[int]: ...
    def send_pages(self, keys: Sequence[Key], pages: Sequence[memoryview]) -> None: ...
    def receive_pages(
        self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]: ...
    def close(self) -> None: ...
