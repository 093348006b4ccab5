"""Updates the keys of vLLM's requests, and vLLM's own prefix cache, as epochs, weights and adapters change."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import ADAPTER, label_of
from kvtide.core.protocol.host import NO_KEY_STATE
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.files import Stamp, content_digest, stamp_of
from kvtide_service.connectors.identity import Identity, KeyContext, private_key
from kvtide_service.connectors.vllm.device import Device
from kvtide_service.connectors.vllm.hooks import EngineHooks
from kvtide_service.connectors.vllm.sequence import Sequence, has_keys

log = logging.getLogger("vllm.kvtide")  # vLLM shows only its own loggers' messages below a warning


class Adapter(NamedTuple):
    stamp: Stamp
    digest: Future[Key] | None  # None if there is no telling which weights vLLM has


class Adapters:
    """vLLM reads an adapter's files at some time after the first request with its number, and maybe again later.

    So the files name its content only for as long as they have not changed since then.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Adapter] = {}
        self.by_number: dict[int, Adapter] = {}
        self._reader = ThreadPoolExecutor(1, "kvtide-adapters")

    def record(self, lora: Any, *, reloading: bool = False) -> bool:
        """Record an adapter, and return whether its name had other content. `reloading` means vLLM rereads it."""
        number, stamp = lora.lora_int_id, stamp_of(lora.lora_path)
        adapter = None if reloading else self.by_number.get(number)
        if adapter is None or not adapter.stamp:
            adapter = Adapter(stamp, self._reader.submit(content_digest, stamp) if stamp else None)
        elif stamp and adapter.stamp != stamp:  # files that have gone leave vLLM with what it had
            adapter = Adapter(stamp, None)
        former = self.by_name.get(lora.lora_name, adapter)
        self.by_number[number] = self.by_name[lora.lora_name] = adapter
        return former.stamp != adapter.stamp or (former.digest is None and (reloading or adapter.digest is not None))


def known_digest(adapter: Adapter) -> Key | None:
    digest = adapter.digest
    return digest.result() if digest and digest.done() and not digest.exception() else None


@dataclass(eq=False)
class RequestKeys:
    """A request's keys follow every change until it begins. After that, a change means that it stores no more."""

    _identity: Identity
    _sequences: dict[str, Sequence]
    _manager: Any
    _device: Device
    _hooks: EngineHooks
    _client: Client

    def __post_init__(self) -> None:
        self.adapters = Adapters()
        self._key_context = KeyContext.of(NO_KEY_STATE)
        self._old_encodings = False  # vLLM's cache of encoded media may have some from earlier weights
        self._root_all()

    def add(self, sequence: Sequence) -> None:
        self.follow_epochs()
        self.check_adapter(sequence.request.lora_request)
        if self._old_encodings:
            self._drop_encodings()
        self.root(sequence)

    def adapter(self, sequence: Sequence) -> Adapter | None:
        lora = sequence.request.lora_request
        return self.adapters.by_number[lora.lora_int_id] if lora else None

    def root(self, sequence: Sequence) -> None:
        """Recompute the root of a request's keys. If that has changed after the request began, it stops sharing."""
        key_context = self._key_context
        root = None
        sequence.scope = sequence.scope._replace(tenant=key_context.tenant_of(sequence.scope.salt))
        sequence.label = key_context.epochs.label(sequence.scope)
        content = known_digest(adapter) if (adapter := self.adapter(sequence)) else b""
        hashed_media = self._manager.enable_caching and not self._old_encodings
        if key_context.key_state.version and content is not None and has_keys(sequence.request, hashed_media):
            root = key_context.epochs.root(sequence.scope._replace(model=self.model_key, adapter_digest=content))
        if root == sequence.root or (root is None and sequence.root and not sequence.shared):
            return
        sequence.stop_sharing(self._client)
        if not sequence.began:
            sequence.root = root or private_key()
            sequence.shared = root is not None
            sequence.keys = []

    def follow_epochs(self) -> bool:
        """Apply any invalidations that the coordinator has sent. Returns whether there was a new KeyState."""
        first = self._key_context
        for key_context in self._client.key_contexts():
            if key_context.key_state.version != (known := self._key_context).key_state.version:
                self._key_context = key_context
                if covers := key_context.invalidated_since(known.key_state):
                    self._purge(covers)
        if self._key_context is not first:
            self._root_all()
        return self._key_context is not first

    def follow_weights(self, parameters: Key | None) -> bool:
        """Take a new digest of the parameters. Returns whether they have changed."""
        if not self._identity.update(parameters):
            return False
        if parameters:
            log.info("vLLM's weights have changed, so kvtide has emptied its prefix cache and uses other keys")
        else:
            log.warning("vLLM's weights may have changed, and kvtide cannot read them: its KV is no longer shared")
        self._device.evict(set(range(self._device.pool.num_gpu_blocks)))
        self._purge(lambda _: True)
        self._old_encodings = True
        self._drop_encodings()
        self._root_all()
        return True

    def check_adapter(self, lora: Any, *, reloading: bool = False) -> None:
        """Purge an adapter's blocks if its content has changed. vLLM's hashes cover only its name and path."""
        if lora and self.adapters.record(lora, reloading=reloading):
            self._purge(lambda label: not (label ^ label_of(0, "", lora.lora_name)) & ADAPTER)

    def _drop_encodings(self) -> None:
        """Empty vLLM's encoder cache, unless a request may need it. Until then, no request with media is shared."""
        if not any(sequence.began and sequence.request.mm_features for sequence in self._sequences.values()):
            self._hooks.reset_encoder_cache()
            self._old_encodings = False

    def _root_all(self) -> None:
        self.model_key = self._identity.key(self._key_context)
        self._client.claim(self._identity.claim(self._key_context))
        for sequence in self._sequences.values():
            self.root(sequence)

    def _purge(self, covers: Callable[[int], bool]) -> None:
        self._device.purge(covers)
        for sequence in self._sequences.values():
            if sequence.began and covers(sequence.label):
                request = sequence.request
                sequence.stop_sharing(self._client)
                groups = self._manager.get_blocks(request.request_id).blocks
                self._device.evict({block.block_id for blocks in groups for block in blocks if not block.is_null})
                request.cache_salt = private_key().hex()  # so nobody can hit what vLLM caches of it from now on
                request.block_hashes.clear()
                request.update_block_hashes()
