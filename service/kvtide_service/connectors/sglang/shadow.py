"""An estimate of the prompts that SGLang's own tiers have, since it tells a storage backend nothing of them."""

from collections import OrderedDict

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change


class ShadowCache:
    """Keeps the keys of the most recently used blocks, as many as SGLang has room for. It only guides placement."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._keys = OrderedDict[Key, None]()  # the next to be evicted first
        self._changes: list[Change] = []

    def use(self, keys: list[Key]) -> None:
        """Note a sequence's blocks. Its deepest are evicted first."""
        self._record(True, [key for key in keys if key not in self._keys])
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        self._record(False, [self._keys.popitem(last=False)[0] for _ in range(len(self._keys) - self._blocks)])

    def clear(self) -> None:
        self._record(False, list(self._keys))
        self._keys.clear()

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def all_keys(self) -> list[Change]:
        return [Change(True, list(self._keys))]

    def _record(self, stored: bool, keys: list[Key]) -> None:
        if keys:
            self._changes.append(Change(stored, keys))
