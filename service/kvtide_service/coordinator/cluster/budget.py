"""A node's host budget, which the operator may change while the service runs."""

from collections.abc import Callable

from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.host import SetSlabs
from kvtide.memory.budget import Budget, NodeMemory, resolve_budget
from kvtide_service.net.stream import Link

MAX_SLABS = 1 << 20  # each rank keeps a table of them


class NodeBudget:
    """The arena cannot be resized once it is shared, so it spans the most that the node's safety terms allow.

    Those terms keep the reading from before the ranks started: a later one would count the tier against itself.
    """

    def __init__(
        self, memory: NodeMemory, ranks: int, host_size_bytes: int | None, cut: Callable[[int], Geometry]
    ) -> None:
        self.ranks, self._memory = ranks, memory
        self._link: Link | None = None
        self.budget = self._resolve(host_size_bytes)
        ceiling_bytes = self._resolve(memory.total_bytes).bytes
        arena = cut(self.budget.bytes or ceiling_bytes)
        self.arena = arena._replace(slabs=min(MAX_SLABS, ceiling_bytes // arena.slab_bytes))

    @property
    def slabs(self) -> int:
        return min(self.arena.slabs, self.budget.bytes // self.arena.slab_bytes)

    def set(self, host_size_bytes: int | None) -> None:
        self.budget = self._resolve(host_size_bytes)
        if self.arena.slabs == MAX_SLABS and self.budget.bytes > self.arena.size_bytes:
            self.budget = Budget(self.arena.size_bytes, "arena", self.budget.terms | {"arena": self.arena.size_bytes})
        self.tell(self._link)

    def tell(self, link: Link | None) -> None:
        """Have the host tier at the other end follow the budget, from now on."""
        self._link = link
        if link:
            link.send([SetSlabs(self.slabs)])

    def explain(self, committed_bytes: int) -> str:
        if (excess := committed_bytes - self.budget.bytes) <= 0:
            return self.budget.explain()
        return f"{self.budget.explain()}; {excess:,} bytes go back once every rank has stopped using them"

    def _resolve(self, host_size_bytes: int | None) -> Budget:
        return resolve_budget(self._memory, ranks=self.ranks, host_size_bytes=host_size_bytes)
