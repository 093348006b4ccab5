"""A storage backend for SGLang's HiCache. SGLang calls it from threads of its own, and no step waits for those."""

import math
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.runtime_context import get_lora, get_model
from torch import Tensor

from kvtide.core.connected import Attach, Keep, Paging, Served
from kvtide.core.keys import Key, digest
from kvtide.core.queue import Scope
from kvtide.errors import InputError
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.files import weights_digest
from kvtide_service.connectors.identity import private_key, settings_digest
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import Pages, load, store, times
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.views import as_pool

T = TypeVar("T")

UNKNOWN = 1 << 24  # for the context and the vocabulary, which matter only to an engine that is a rank


class KVTideStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang's hashes cover the tokens, the salt and the adapter. Our keys add the model, the shard and the layout.

    Each shard has keys of its own, and SGLang takes the shortest of their hits.
    """

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        self._config = storage_config
        self._options = Options.of(storage_config.extra_config.get("kvtide", {}))
        self._client: Client | None = None
        storage_config.extra_config["interface_v1"] = 1  # so that pages come as places in its pool, and not as copies

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, model, size = self._config, get_model(), mem_pool_host.page_size
        first, second = (mem_pool_host.get_data_page(page * size, flat=False) for page in (0, 1))
        stride = second.storage_offset() - first.storage_offset()
        if stride <= 0 or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
            raise InputError(f"kvtide cannot move the pages of a {type(mem_pool_host).__name__}. Use another backend.")
        pool = as_pool(first, mem_pool_host.size // size, stride, zip(first.shape, first.stride(), strict=True))
        heads = () if config.is_mla_model else (config.tp_rank, config.tp_size)
        settings = settings_digest(
            *(version("sglang"), config.model_name, mem_pool_host.layout, first.shape, first.dtype),
            *(model.dtype, model.kv_cache_dtype, model.quantization, model.quantization_param_path),
            *(model.json_model_override_args, model.context_length),
            # Its hashes know an adapter that is loaded at the start only by its name and path.
            [
                (weights_digest(adapter.lora_path, None, "", math.inf) or private_key()).hex()
                for adapter in get_lora().lora_paths or ()
            ],
            *(heads, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
        )
        weights = weights_digest(model.model_path, model.revision, self._options.weights, math.inf) or private_key()
        self._model_key = private_key() if model.load_format == "dummy" else digest(b"sglang", weights, settings)
        page_bytes = pool[0].numel()
        paging = Paging(
            (("full", None, page_bytes),), size, "bf16" if first.dtype == torch.bfloat16 else "fp16", UNKNOWN, UNKNOWN
        )
        served = Served(model.model_path, self._model_key, paging, "cpu")
        self._client = Client(self._options, Attach((page_bytes,), served), [pool])
        self._client.settle()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool is not self.mem_pool_host:
            raise InputError(
                f"kvtide's backend stores one pool of KV, and this model also has {host_pool_name}. "
                "Use another backend."
            )

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """How many of the first pages the tier has. To ask brings them up from its disk."""

        async def count(session: Session) -> int:
            if (slots := await session.peek(self._keys(session, keys))) is None:
                return 0
            return int(np.count_nonzero(slots.indices == np.arange(len(slots.indices))))

        return self._call(count) or 0

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(self, keys: list[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        async def get(session: Session) -> list[bool]:
            pages = self._pages(session, keys, host_indices, extra_info)
            arrived: list[bool] = (await load(session, pages, None)).tolist()
            session.send(Keep(pages.keys, times(pages.depths), len(keys)))
            return arrived

        return self._call(get) or [False] * len(keys)

    def batch_set_v1(self, keys: list[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        async def put(session: Session) -> bool:
            pages = self._pages(session, keys, host_indices, extra_info)
            return await store(session, pages, None, lambda at: at >= 0)  # SGLang holds them until this returns

        return [bool(self._call(put))] * len(keys)

    def clear(self) -> None:
        """Nothing that has been stored is found again, by this process. Others keep what they share."""
        self._model_key = private_key()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def get(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("kvtide's backend has only HiCache's interface_v1")

    set = batch_get = batch_set = get

    def _keys(self, session: Session, hashes: list[str]) -> list[Key]:
        root = session.lineage.epochs.root(Scope(model=self._model_key))
        return [digest(root, page_hash.encode()) for page_hash in hashes]

    def _pages(self, session: Session, hashes: list[str], host_indices: Tensor, extra_info: Any) -> Pages:
        size = self.mem_pool_host.page_size
        numbers = host_indices[::size].numpy() // size
        before = len((extra_info and extra_info.prefix_keys) or ())
        return Pages(self._keys(session, hashes), 0 * numbers, numbers, before + np.arange(len(hashes)), 0 * numbers)

    def _call(self, work: Callable[[Session], Coroutine[Any, Any, T]]) -> T | None:
        if not (self._client and (session := self._client.session)):
            return None
        future = self._client.post(lambda: work(session))
        self._client.flush()
        return future.result()
