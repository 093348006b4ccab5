"""Reports a vLLM's requests and cached blocks to the coordinator."""

from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import EngineHello, Load
from kvtide_service.connectors.reporter import Reporter, Summary
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.vllm.device import Device
from kvtide_service.connectors.vllm.hooks import EngineHooks
from kvtide_service.connectors.vllm.keys import RequestKeys, known_digest
from kvtide_service.connectors.vllm.sequence import Sequence


class VllmReporter(Reporter):
    def __init__(
        self, hello: EngineHello, sequences: dict[str, Sequence], device: Device, keys: RequestKeys, hooks: EngineHooks
    ) -> None:
        super().__init__(hello)
        self._sequences = sequences
        self._device = device
        self._keys = keys
        self._hooks = hooks

    def _look(self, session: Session | None) -> tuple[Summary, list[Change]]:
        changes = self._device.take_changes()
        return Summary(self._keys.model_key, len(self._sequences), self._hooks.is_paused), changes

    def _all_keys(self) -> list[Change]:
        return self._device.all_keys()

    def _load(self) -> Load:
        pool = self._device.pool
        rows = [sequence.load() for sequence in list(self._sequences.values())]
        blocks = pool.num_gpu_blocks - 1
        held = blocks - pool.get_num_free_blocks()
        cached = min(blocks - held, max(0, self._device.keyed_blocks - held))
        held_bytes, cached_bytes = (count * self._hello.pool_bytes // blocks for count in (held, cached))
        return Load.of(rows, held_bytes, cached_bytes, self.counters["steps"], paused=self._hooks.is_paused)

    def _adapters(self) -> dict[str, bytes]:
        return {name: known_digest(adapter) or b"" for name, adapter in list(self._keys.adapters.by_name.items())}
