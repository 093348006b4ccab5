"""The pool of a device whose pages all have one size, as most models' do."""

from collections.abc import Mapping

from kvtide.core.pages.arrays import Ints, Stack
from kvtide.core.pages.pool import Freed, PagePool, Shortfall


class UniformPool(PagePool):
    """Each page fills a slab, so a claim fits whenever its bytes do, and no claim moves a page.

    A freed page keeps its id and its offset for the next claim. The slab allocator is used only for pages that the
    pool has never had, and when the pool shrinks.
    """

    def __init__(self, page_bytes: int) -> None:
        super().__init__(page_bytes)
        self._page_bytes = page_bytes
        self._spare = Stack()  # free pages that still have their offsets

    def claim(self, wants: Mapping[int, int], *, evict: bool) -> dict[int, Ints] | Shortfall:
        pages = self.claim_size(self._page_bytes, wants.get(self._page_bytes, 0), evict=evict)
        return pages if isinstance(pages, Shortfall) else dict.fromkeys(wants, pages)

    def claim_size(self, size: int, count: int, *, evict: bool) -> Ints | Shortfall:
        lacking_bytes = size * count + self.used_bytes - self.total_bytes
        if lacking_bytes > 0:
            if not evict or lacking_bytes > self.cached_bytes:
                return Shortfall(size * count, self.room_bytes(evict=evict))
            self._free(self._pop_victims(lacking_bytes))
        if count > len(self._spare):
            self._spare.push(self._place(size, count - len(self._spare))[::-1])
        return self._hold_new(size, self._spare.take(count))

    def shrink(self, slabs: int) -> int:
        self._return_spare()
        return super().shrink(slabs)

    def evict(self, size_bytes: int) -> None:
        super().evict(size_bytes)
        self._return_spare()  # `shrink` moves pages into the room that it has evicted

    def _give_back(self, pages: Ints) -> None:
        self._effects.append(Freed(self._page_bytes, self.offsets[pages]))
        self.used_bytes -= self._page_bytes * len(pages)
        self._spare.push(pages)

    def _return_spare(self) -> None:
        pages = self._spare.take(len(self._spare))[::-1]
        self.slabs.free(self._page_bytes, self.offsets[pages])
        self._free_ids.push(pages)
