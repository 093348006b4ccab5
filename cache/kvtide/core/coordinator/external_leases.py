"""The leases on an engine behind a connector, and which of the engine's requests belong to each."""

from collections import defaultdict
from dataclasses import dataclass

from kvtide.core.pages.keys import Key, common_blocks
from kvtide.core.protocol.connector import Load, RequestStarted
from kvtide.core.protocol.lease import NO_TAG
from kvtide.core.protocol.request import Request


@dataclass(slots=True, eq=False)
class Lease:
    request: Request
    tag: int
    sequences: int
    worst_bytes: int  # for all of them to reach their full lengths
    shared_blocks: int = 0  # of its prompt, that an earlier lease's request will have on the device too
    tag_seen: bool = False  # so it is not matched by its prompt


class Leases:
    """A lease is unused until the engine first reports a request of it. From then on it reserves nothing.

    A request with a token belongs to the lease with its tag. One without belongs to a lease with its prompt's length.
    """

    def __init__(self) -> None:
        self.by_handle: dict[int, Lease] = {}
        self.unused: dict[int, Lease] = {}
        self.unused_sequences = self.unused_tokens = self.unused_worst_bytes = 0  # of those together
        self.owners: list[Lease | None] = []  # of each request in the engine's last report

    def __len__(self) -> int:
        return len(self.by_handle)

    def add(self, lease: Lease) -> None:
        self.by_handle[lease.request.handle] = self.unused[lease.request.handle] = lease
        self._count_unused(lease, 1)

    def remove(self, handle: int) -> Lease | None:
        self._stop_reserving(handle)
        return self.by_handle.pop(handle, None)

    def match(self, load: Load, started: list[RequestStarted]) -> None:
        """Find the owners of the engine's requests. Some of those that have `started` may have ended already."""
        by_tag = {lease.tag: lease for lease in self.by_handle.values() if lease.tag != NO_TAG}
        tags = load.lease_tags.tolist()
        self.owners = list(map(by_tag.get, tags))
        for lease in filter(None, [*self.owners, *(by_tag.get(event.lease_tag) for event in started)]):
            lease.tag_seen = True
            self._stop_reserving(lease.request.handle)
        if NO_TAG in tags or any(event.lease_tag == NO_TAG for event in started):
            self._match_by_prompt(load, [len(event.request.tokens) for event in started if event.lease_tag == NO_TAG])

    def shared_blocks(self, keys: list[Key]) -> int:
        """Return the longest prefix of these blocks that is in the prompt of an unused lease, or of a running one."""
        longest = 0
        for lease in filter(None, [*self.unused.values(), *self.owners]):
            other = lease.request.keys
            # A key covers all the blocks before it, so one comparison shows whether these two share more.
            if longest < len(keys) and longest < len(other) and keys[longest] == other[longest]:
                longest = common_blocks(keys, other)
        return longest

    def _stop_reserving(self, handle: int) -> None:
        if lease := self.unused.pop(handle, None):
            self._count_unused(lease, -1)

    def _count_unused(self, lease: Lease, sign: int) -> None:
        self.unused_sequences += sign * lease.sequences
        self.unused_tokens += sign * lease.sequences * len(lease.request.tokens)
        self.unused_worst_bytes += sign * lease.worst_bytes

    def _match_by_prompt(self, load: Load, started_lengths: list[int]) -> None:
        rows = defaultdict[int, list[int | None]](list)  # by the prompt's length, with the furthest on last
        for row in load.generated.argsort().tolist():
            if load.lease_tags[row] == NO_TAG:
                rows[load.prompts.item(row)].append(row)
        for length in [length for length in started_lengths if length not in rows]:
            rows[length].append(None)  # it has ended
        for handle, lease in self.by_handle.items():  # the oldest first
            candidates = [] if lease.tag_seen else rows[len(lease.request.tokens)]
            for _ in range(min(lease.sequences, len(candidates))):
                self._stop_reserving(handle)
                if (row := candidates.pop()) is not None:
                    self.owners[row] = lease
