"""What the two halves of the connector say to each other, inside vLLM's own messages."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtide.core.pages.keys import Key

# For how long the stores of a preempted request are waited for: by a step that would overwrite their blocks, and by
# the request itself before it resumes.
PREEMPTION_WAIT_S = 0.25


class Stack(NamedTuple):
    """Layers of one of vLLM's groups that lie evenly spaced in a worker's memory, and so make one pool for a mover."""

    group: int
    page_bytes: int
    bf16: bool
    form: str  # all that decides what the bytes mean


@dataclass
class Shard(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's part of the KV. Workers that hold the same bytes, as under MLA, have the same place."""

    place: tuple[int, int]  # the pipeline stage, and the shard within it
    stacks: list[Stack]
    device: str
    network: str  # the machine and the network namespace, in which it looks for the host tier


class Lane(NamedTuple):
    """One of kvtide's groups: a track's blocks, in one stack of one shard."""

    track: int
    place: tuple[int, int]
    stack: int


class Block(NamedTuple):
    key: Key
    track: int
    id: int  # in vLLM's pool
    depth: int
    label: int


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells the workers to copy in one step."""

    lanes: tuple[Lane, ...] = ()  # by kvtide's group. Only set when there is something to copy
    reused: list[int] = field(default_factory=list)  # blocks that are about to be overwritten
    preempts: bool = False  # a request is preempted now, so some of those may have KV that is needed again
    loads: dict[str, list[Block]] = field(default_factory=dict)  # by request
    idle: bool = False  # the engine has nothing to run until one of those ends
    stores: list[Block] = field(default_factory=list)  # the blocks that this step fills


@dataclass
class Progress(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What the workers tell the scheduler after a step."""

    counters: Counter[str]  # since the last one
    weights_touched: bool  # since the scheduler took their digest, so nothing was copied

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.counters + other.counters, self.weights_touched or other.weights_touched)
