"""The half of the connector in each of vLLM's workers: it copies that worker's shard."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import group_kernel_blocks

from kvtide.core.arrays import Ints
from kvtide.core.connected import Attach
from kvtide.core.keys import page_keys
from kvtide_service.connectors.client import REDIAL_S, Client
from kvtide_service.connectors.copier import Fence, fence
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import Pages, load, store
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.views import as_pool
from kvtide_service.connectors.vllm.messages import Block, Lane, Orders, Shard, Stack


class WorkerSide:
    """A store holds no block of vLLM's. Each block's uses are counted, and a store of an earlier one is void."""

    def __init__(self, config: Any, cache: Any, tensors: dict[str, Tensor], options: Options) -> None:
        self._pools, stacks = [], []
        for number, group in enumerate(cache.kv_cache_groups):
            layers = [group_kernel_blocks(tensors[name], cache.num_blocks) for name in group.layer_names]
            backends = sorted({_backend(config, name) for name in group.layer_names})
            for stack in _evenly_spaced(layers):
                first, apart = stack[0], stack[-1].storage_offset() - stack[0].storage_offset()
                page = [(len(stack), int(apart) // max(1, len(stack) - 1))]
                page += zip(first.shape[1:], first.stride()[1:], strict=True)
                self._pools.append(pool := as_pool(first, len(first), first.stride(0), page))
                order = np.argsort([stride * (length > 1) for length, stride in page], kind="stable").tolist()
                form = backends, first.dtype, len(stack), first.shape[1:], order
                stacks.append(Stack(number, pool[0].numel(), first.dtype == torch.bfloat16, repr(form)))
        self._device, self._replicas = self._pools[0].device, cache.kv_tp_replicas
        shard, self._replica = divmod(get_tensor_model_parallel_rank(), self._replicas)
        self.shard = Shard((get_pp_group().rank_in_group, shard), stacks, self._device.type)
        self._options = options
        self._client: Client | None = None
        self._uses = np.zeros(len(self._pools[0]), np.int64)
        self._loads: dict[str, Future[bool | None] | None] = {}

    def open(self) -> None:
        attach = Attach(tuple(stack.page_bytes for stack in self.shard.stacks))
        self._client = self._client or Client(self._options, attach, self._pools)

    def close(self) -> None:
        """Returns once no copy touches the pool."""
        if self._client:
            self._client.close()
        self._client = None

    def before_step(self, orders: Orders) -> None:
        if orders.reused:
            self._uses[orders.reused] += 1

    def after_step(self, orders: Orders) -> None:
        self._loads |= dict.fromkeys(orders.loads)
        if not (orders.lanes and (client := self._client)):
            return
        after = fence(self._device)
        if session := client.session:
            for request, blocks in orders.loads.items():
                self._loads[request] = client.post(partial(self._load, session, orders.lanes, blocks, after))
        # Workers that hold the same bytes all load them, and share the stores out.
        if mine := [block for block in orders.stores if block.depth % self._replicas == self._replica]:
            pages = self._pages(orders.lanes, mine)
            client.post(partial(self._store, client, pages, self._uses[pages.numbers], after))
        client.flush()

    def ended_loads(self) -> dict[str, bool]:
        """Whether each has arrived whole."""
        ended = [request for request, future in self._loads.items() if future is None or future.done()]
        return {request: bool((future := self._loads.pop(request)) and future.result()) for request in ended}

    async def _load(self, session: Session, lanes: tuple[Lane, ...], blocks: list[Block], after: Fence) -> bool:
        return bool((await load(session, self._pages(lanes, blocks), after)).all())

    async def _store(self, client: Client, pages: Pages, uses: Ints, after: Fence) -> None:
        if client.session is None:
            await asyncio.sleep(2 * REDIAL_S)  # the scheduler has found the tier, so this client is about to
        if session := client.session:
            await store(session, pages, after, lambda at: self._uses[pages.numbers[at]] == uses[at])

    def _pages(self, lanes: tuple[Lane, ...], blocks: list[Block]) -> Pages:
        keys, rows = [], []
        for group, lane in enumerate(lanes):
            if lane.place == self.shard.place:
                mine = [block for block in blocks if block.track == lane.track]
                keys += page_keys([block.key for block in mine], group)
                rows += [(lane.stack, block.id, block.depth, block.label) for block in mine]
        return Pages(keys, *np.array(rows, np.int64).reshape(-1, 4).T)


def _backend(config: Any, layer: str) -> str:
    return str(config.compilation_config.static_forward_context[layer].get_attn_backend().get_name())


def _evenly_spaced(layers: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of like layers, in one allocation and equally far apart. A layer that reads another's KV is left out."""

    def kind(layer: Tensor) -> object:
        return layer.untyped_storage().data_ptr(), layer.dtype, layer.shape, layer.stride()

    by_kind: dict[object, list[Tensor]] = {}
    for layer in {layer.data_ptr(): layer for layer in layers}.values():
        by_kind.setdefault(kind(layer), []).append(layer)
    for alike in by_kind.values():
        run: list[Tensor] = []
        for layer in sorted(alike, key=Tensor.data_ptr):
            if len(run) > 1 and layer.data_ptr() - run[-1].data_ptr() != run[1].data_ptr() - run[0].data_ptr():
                yield run
                run = []
            run.append(layer)
        yield run
