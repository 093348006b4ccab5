"""The half of the connector in each of vLLM's workers: it copies that worker's shard."""

import asyncio
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import group_kernel_blocks

from kvtide.core.pages.keys import page_keys
from kvtide.core.protocol.connector import Attach
from kvtide_service.connectors.client import REDIAL_S, Client
from kvtide_service.connectors.copier import Fence, fence
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import Pages, load, store
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.vllm.hooks import hook_worker
from kvtide_service.connectors.vllm.messages import PREEMPTION_WAIT_S, Block, Lane, Orders, Progress, Shard
from kvtide_service.connectors.vllm.stacks import stacks_of
from kvtide_service.net.stream import network_namespace

# An idle engine waits this long for a load in the step that starts it. Otherwise vLLM learns of the load's end only
# after another empty step, and it sleeps for a millisecond after each.
IDLE_LOAD_WAIT_S = 0.005

Lanes = tuple[Lane, ...]


class WorkerSide:
    """A store holds none of vLLM's blocks. If vLLM reuses a block before its copy has ended, the copy is dropped."""

    def __init__(self, config: Any, cache: Any, tensors: dict[str, Tensor], options: Options) -> None:
        self._pools = []
        stacks = []
        self._tensors = tensors  # a pool that spans several of them does not own their memory
        for number, group in enumerate(cache.kv_cache_groups):
            layers = [group_kernel_blocks(tensors[name], cache.num_blocks) for name in group.layer_names]
            backends = sorted({_backend(config, name) for name in group.layer_names})
            for pool, stack in stacks_of(number, layers, backends):
                self._pools.append(pool)
                stacks.append(stack)
        self._device = self._pools[0].device
        self._replicas = cache.kv_tp_replicas
        shard, self._replica = divmod(get_tensor_model_parallel_rank(), self._replicas)
        self.shard = Shard((get_pp_group().rank_in_group, shard), stacks, self._device.type, network_namespace())
        self._options = options
        self._client: Client | None = None
        self._step = 0
        self._reused_in = np.zeros(len(self._pools[0]), np.int64)  # for each block, the last step that reused it
        self._loads: dict[str, Future[bool | None] | None] = {}
        self._stores: list[tuple[Future[None], list[Block]]] = []  # those that may not have ended
        self._told = Counter[str]()  # the client's counters at the last `progress`
        self._weights_touched = False
        self.weights = hook_worker(config, self.hello)

    def hello(self) -> Shard:
        """Connect, and return this worker's shard. It is called after CUDA graph capture, which pinning would break."""
        self.open()
        return self.shard

    def open(self) -> None:
        packs = self._device.type == "cuda" and any(stack.bf16 for stack in self.shard.stacks)
        attach = Attach(tuple(stack.page_bytes for stack in self.shard.stacks), packs=packs)
        self._client = self._client or Client(self._options, attach, self._pools)

    def close(self) -> None:
        """Disconnect, and return once no copy touches the pool."""
        if self._client:
            self._client.close()
        self._client = None
        self._told = Counter()
        self._stores = []

    def before_step(self, orders: Orders) -> None:
        """Note the blocks that this step overwrites. While a request is preempted, first wait for their stores."""
        self._step += 1
        if not orders.reused:
            return
        if orders.preempts and self._client and self._client.session:
            self._client.flush()
            reused = set(orders.reused)
            racing = [future for future, blocks in self._stores if any(block.id in reused for block in blocks)]
            wait(racing, PREEMPTION_WAIT_S)
        self._reused_in[orders.reused] = self._step

    def after_step(self, orders: Orders) -> None:
        """Start this step's loads and the previous step's stores.

        Stores start a step late, as in vLLM's own offloading, so that they do not delay the step's sampled tokens.
        """
        self._loads |= dict.fromkeys(orders.loads)
        # `current` may call another process, so it is asked only when there is something to copy.
        touched = self.weights is not None and (self.weights.pending or bool(orders.lanes and not self.weights.current))
        self._weights_touched |= touched
        if (client := self._client) is None:
            return
        if touched or not orders.lanes:
            client.flush()
            return
        after = fence(self._device)
        if session := client.session:
            for request, blocks in orders.loads.items():
                self._loads[request] = client.post(partial(self._load, session, orders.lanes, blocks, after))
        client.flush()
        # Workers that hold the same bytes all load them, and each stores a share of them.
        if mine := [block for block in orders.stores if block.depth % self._replicas == self._replica]:
            self._stores = [(future, blocks) for future, blocks in self._stores if not future.done()]
            stored = client.post(partial(self._store, client, orders.lanes, mine, self._step, after))
            self._stores.append((stored, mine))
        if orders.idle:
            wait(list(filter(None, self._loads.values())), IDLE_LOAD_WAIT_S, FIRST_COMPLETED)

    def ended_loads(self) -> dict[str, bool]:
        """Return the requests whose loads have ended since the last call, each with whether its load succeeded."""
        ended = [request for request, future in self._loads.items() if future is None or future.done()]
        return {request: bool((future := self._loads.pop(request)) and future.result()) for request in ended}

    def progress(self) -> Progress | None:
        counted = self._client.counters if self._client else self._told
        if counted.items() == self._told.items() and not self._weights_touched:
            return None
        told, self._told = self._told, Counter(dict(counted))  # the client's thread goes on counting
        touched, self._weights_touched = self._weights_touched, False
        return Progress(self._told - told, touched)

    async def _load(self, session: Session, lanes: Lanes, blocks: list[Block], after: Fence) -> bool:
        return bool((await load(session, self._pages(lanes, blocks), after)).all())

    async def _store(self, client: Client, lanes: Lanes, blocks: list[Block], step: int, after: Fence) -> None:
        if client.session is None:
            await asyncio.sleep(2 * REDIAL_S)  # the scheduler has found the tier, so this client is about to
        if session := client.session:
            pages = self._pages(lanes, blocks)
            await store(session, pages, after, lambda at: self._reused_in[pages.numbers[at]] <= step)

    def _pages(self, lanes: Lanes, blocks: list[Block]) -> Pages:
        keys = []
        rows = []
        for group, lane in enumerate(lanes):
            if lane.place == self.shard.place:
                mine = [block for block in blocks if block.track == lane.track]
                keys += page_keys([block.key for block in mine], group)
                rows += [(lane.stack, block.id, block.depth, block.label) for block in mine]
        return Pages(keys, *np.array(rows, np.int64).reshape(-1, 4).T)


def _backend(config: Any, layer: str) -> str:
    return str(config.compilation_config.static_forward_context[layer].get_attn_backend().get_name())
