"""The backend's side of HiCache's interface. SGLang calls it from threads of its own, and no step waits for those."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from torch import Tensor

from kvtide.core.pages.keys import Key, digest
from kvtide.core.pages.labels import label_of
from kvtide.core.protocol.connector import Attach, Clear, EngineHello, ModelInfo, Paging
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import NO_KEY_STATE
from kvtide.core.protocol.rank import Touch
from kvtide.errors import InputError
from kvtide.layout.groups import KVDtype
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.identity import KeyContext
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import Pages, as_pool, evict_order, load, store
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.sglang.internals import Scheduler
from kvtide_service.connectors.sglang.reporter import SglangReporter
from kvtide_service.connectors.sglang.settings import KeyParts, served_name, with_tokenizer
from kvtide_service.connectors.sglang.watch import Digest, DigestWatch, watch_weights

log = logging.getLogger(__name__)

T = TypeVar("T")

UNKNOWN = 1 << 24  # for the context and the vocabulary, which matter only to an engine that is a rank
NO_RANK = "SGLang is a rank only where kvtide can follow its weights, and without prefill/decode disaggregation."


class KVTideStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang's hashes cover the tokens, the salt and the adapter. Our keys add the model, the shard and the layout.

    Each shard has keys of its own, and SGLang takes the shortest of their hits.
    """

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        self._config = storage_config
        self._options = Options.of(storage_config.extra_config.get("kvtide", {}))
        self._client: Client | None = None
        self._stop_reporting: Callable[[], None] = lambda: None
        self._clearing = False
        self._cleared_from: KeyContext | None = None  # what the coordinator had last said when it was asked to clear
        storage_config.extra_config["interface_v1"] = 1  # so that pages come as places in its pool, and not as copies

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        size = mem_pool_host.page_size
        first, second = (mem_pool_host.get_data_page(page * size, flat=False) for page in (0, 1))
        stride = second.storage_offset() - first.storage_offset()
        if stride <= 0 or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
            raise InputError(f"kvtide cannot move the pages of a {type(mem_pool_host).__name__}. Use another backend.")
        pool = as_pool(first, mem_pool_host.size // size, stride, zip(first.shape, first.stride(), strict=True))
        scheduler = Scheduler.calling()
        parts = KeyParts(self._config, mem_pool_host.layout, first)
        self._watch = watch_weights(scheduler, mem_pool_host)
        self._digest = self._watch.latest  # the one that the identity has
        files_key = parts.files_key(self._options.weights, scheduler is None or scheduler.starting)
        self._identity = parts.identity(self._watch.configs, files_key, self._digest.result())
        unconnected = KeyContext.of(NO_KEY_STATE)
        page_bytes = pool[0].numel()
        # Only a tested version's limits can be read.
        known = scheduler if isinstance(self._watch, DigestWatch) else None
        max_seq_len = known.limits.max_seq_len if known else UNKNOWN
        vocab_size = known.limits.vocab_size if known else UNKNOWN
        kv_dtype: KVDtype = "bf16" if first.dtype == torch.bfloat16 else "fp16"
        paging = Paging((("full", None, page_bytes),), size, kv_dtype, max_seq_len, vocab_size)
        served = ModelInfo(served_name(), self._identity.key(unconnected), paging, "cpu")
        is_rank = bool(self._options.address and known and not known.is_disaggregated)
        if self._options.address and not is_rank:
            log.warning("kvtide's option `address` is ignored: %s", NO_RANK)
        self._scope = Scope(served_name=served.name)
        self._client = Client(self._options, Attach((page_bytes,), served, is_rank), [pool])
        self._client.claim(self._identity.claim(unconnected))
        self._client.settle()
        if known and is_rank and known.is_first_worker:
            self._register(known, self._client, served)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool is not self.mem_pool_host:
            raise InputError(
                f"kvtide's backend stores one pool of KV, and this model also has {host_pool_name}. "
                "Use another backend."
            )

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Return how many of the leading pages the host tier has. Asking also reads them from its disk."""

        async def count(session: Session, root: Key) -> int:
            if (slots := await session.peek(_keys(root, keys))) is None:
                return 0
            return int(np.count_nonzero(slots.indices == np.arange(len(slots.indices))))

        return self._with_root(count) or 0

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(self, keys: list[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        async def get(session: Session, root: Key) -> list[bool]:
            pages = self._pages(root, keys, host_indices, extra_info)
            arrived: list[bool] = (await load(session, pages, None)).tolist()
            session.send(Touch(pages.keys, evict_order(pages.depths), len(keys)))
            return arrived

        return self._with_root(get) or [False] * len(keys)

    def batch_set_v1(self, keys: list[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        async def put(session: Session, root: Key) -> bool:
            pages = self._pages(root, keys, host_indices, extra_info)
            return await store(session, pages, None, lambda at: at >= 0)  # SGLang holds them until this returns

        return [bool(self._with_root(put))] * len(keys)

    def clear(self) -> None:
        """Invalidate the whole model, as SGLang's other backends empty their whole store.

        If the coordinator cannot be reached, this process does without kvtide until it has been.
        """

        async def op(session: Session) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._options.wait_s):
                    await session.until(lambda: self._is_cleared(session))

        self._cleared_from = None
        self._clearing = True
        self._call(op)

    def close(self) -> None:
        self._stop_reporting()
        if self._client:
            self._client.close()

    def get(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("kvtide's backend has only HiCache's interface_v1")

    set = batch_get = batch_set = get

    def _register(self, scheduler: Scheduler, client: Client, served: ModelInfo) -> None:
        """Become a rank. It gets no grant, since SGLang does not tell a backend of the requests that it retracts."""
        limits = scheduler.limits
        hello = EngineHello(
            os.getpid(),
            with_tokenizer(served),
            self._options.address,
            limits.dp_rank,
            served.paging.layout().bytes_for(limits.pool_tokens),
            limits.max_batch_size,
            time.time_ns(),
            holds_preempted=False,
        )
        cache_tokens = max(limits.pool_tokens, self.mem_pool_host.size)
        reporter = SglangReporter(
            hello, cache_tokens, lambda key_context: self._model_key(self._watch.digest(), key_context)
        )
        self._stop_reporting = scheduler.wrap_loop(reporter.observe)
        client.post(partial(reporter.run, client))
        client.post(reporter.watch_for_shutdown)
        client.flush()

    def _model_key(self, latest: Digest | None, key_context: KeyContext) -> Key:
        """Return the key of the weights with this digest, or while that is unknown the last. In the client's thread."""
        if self._client and latest and latest is not self._digest and latest.done():
            self._digest = latest
            self._identity.update(latest.result())
            self._client.claim(self._identity.claim(key_context))
        return self._identity.key(key_context)

    def _is_cleared(self, session: Session) -> bool:
        """Whether the last `clear` has taken effect. It is sent again, since the coordinator may be new."""
        now, before = session.key_context, self._cleared_from
        if self._clearing and now is not before:
            if before and now.epochs.root(self._scope) != before.epochs.root(self._scope):
                self._clearing = False
            else:
                self._cleared_from = now
                session.send(Clear(self._scope.served_name))
        return not self._clearing

    def _pages(self, root: Key, hashes: list[str], host_indices: Tensor, extra_info: Any) -> Pages:
        size = self.mem_pool_host.page_size
        numbers = host_indices[::size].numpy() // size
        before = len((extra_info and extra_info.prefix_keys) or ())
        labels = np.full(len(numbers), label_of(0, "", "", self._scope.served_name))
        return Pages(_keys(root, hashes), np.zeros_like(numbers), numbers, before + np.arange(len(hashes)), labels)

    def _with_root(self, work: Callable[[Session, Key], Coroutine[Any, Any, T]]) -> T | None:
        """Run `work` with the root of the keys for the weights that computed SGLang's KV. None if those are unknown."""
        latest = self._watch.digest()
        if not (latest and wait([latest], self._options.wait_s).done):
            return None

        async def run(session: Session) -> T | None:
            scope = self._scope._replace(model=self._model_key(latest, session.key_context))
            if not self._is_cleared(session):
                return None
            return await work(session, session.key_context.epochs.root(scope))

        return self._call(run)

    def _call(self, work: Callable[[Session], Coroutine[Any, Any, T]]) -> T | None:
        if not (self._client and (session := self._client.session)):
            return None
        future = self._client.post(lambda: work(session))
        self._client.flush()
        return future.result()


def _keys(root: Key, hashes: list[str]) -> list[Key]:
    return [digest(root, page_hash.encode()) for page_hash in hashes]
