"""The content of the LoRA adapters that requests name."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kvtide.core.pages.keys import Key
from kvtide_service.connectors.files import Stamp, content_digest, stamp_of


class Adapter(NamedTuple):
    stamp: Stamp
    digest: Future[Key] | None  # None if there is no telling which weights vLLM has


class Adapters:
    """vLLM reads an adapter's files at some time after it first meets its number, and maybe again later.

    So the files name its content only for as long as they have not changed since then.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Adapter] = {}
        self.by_number: dict[int, Adapter] = {}
        self._reader = ThreadPoolExecutor(1, "kvtide-adapters")

    def meet(self, lora: Any, *, afresh: bool = False) -> bool:
        """Returns whether its name has meant something else until now. `afresh` says that vLLM reads it again now."""
        number, stamp = lora.lora_int_id, stamp_of(lora.lora_path)
        adapter = None if afresh else self.by_number.get(number)
        if adapter is None or not adapter.stamp:
            adapter = Adapter(stamp, self._reader.submit(content_digest, stamp) if stamp else None)
        elif stamp and adapter.stamp != stamp:  # files that have gone leave vLLM with what it had
            adapter = Adapter(stamp, None)
        former = self.by_name.get(lora.lora_name, adapter)
        self.by_number[number] = self.by_name[lora.lora_name] = adapter
        return former.stamp != adapter.stamp or (former.digest is None and (afresh or adapter.digest is not None))


def known_digest(adapter: Adapter) -> Key | None:
    digest = adapter.digest
    return digest.result() if digest and digest.done() and not digest.exception() else None
