"""The messages to and from an engine that owns its pool and reaches kvtide through a connector.

Such an engine talks only to its node's host tier, which passes on what is meant for the coordinator. It may be of
another release than they are, so CONTRIBUTING.md limits how `FromConnector`, `ToConnector` and their parts may change.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol import host
from kvtide.core.protocol.lease import NO_TAG
from kvtide.core.protocol.rank import Touch
from kvtide.core.protocol.request import Request
from kvtide.layout.groups import Group, Kind, KVDtype, Layout

MAX_GROUPS = 256  # a page's key names its group in one byte
HEARTBEAT_S = 0.5  # an engine reports at least this often
STALLED_S = 30.0  # an engine hangs if it has had requests for this long, and has taken no step


@dataclass(frozen=True)
class OpaqueLayout(Layout):
    """The layout of pages whose content only the engine can interpret."""

    sizes: tuple[int, ...] = ()

    @cached_property
    def page_bytes(self) -> tuple[int, ...]:
        return self.sizes

    @cached_property
    def bytes_per_token(self) -> int:
        sizes = (size for group, size in zip(self.groups, self.sizes, strict=True) if group.kind != "state")
        return sum(sizes) // self.block_size


class Paging(NamedTuple):
    """How an engine divides its KV into pages. Each shard has groups of its own, so a hit needs every shard."""

    groups: tuple[tuple[Kind, int | None, int], ...]  # kind, window and page bytes
    block_size: int
    kv_dtype: KVDtype  # it only decides whether pages are packed
    max_seq_len: int
    vocab_size: int

    def layout(self) -> Layout:
        groups = tuple(Group(kind, (), 0, 0, window) for kind, window, _ in self.groups)
        sizes = tuple(size for _, _, size in self.groups)
        return OpaqueLayout(groups, self.block_size, self.kv_dtype, self.max_seq_len, self.vocab_size, sizes=sizes)


class ModelInfo(NamedTuple):
    """What an engine runs: one version of the model that is served under `name`."""

    name: str
    model_key: Key
    paging: Paging
    device: str  # of its pool
    tokenizer: bytes = b""  # a digest of its vocabulary
    tokenizer_source: str = ""  # the hub name or the path from which a frontend can load it
    engine: str = "vllm"  # or sglang and its version. They tokenize the same chat differently


# From a connector to its host tier, beside those in host.py. A store's eviction order counts from the tier's clock.


class Attach(NamedTuple):
    """A connector's first message, which describes its pages."""

    page_bytes: tuple[int, ...]
    served: ModelInfo | None = None  # a process that has one shard may not know it
    is_rank: bool = False  # whether an EngineHello will follow
    packs: bool = False  # without `served`: whether its pages are bf16 on CUDA, and so are stored packed


class HoldSuspended(NamedTuple):
    """Hold a preempted request's pages until ReleaseSuspended, as far as the engine's grant goes.

    Those that are stored later are held too, since a request may be preempted before its last stores have ended.
    """

    owner: int
    keys: list[Key]  # block after block


# From a host tier to a connector.


class Attached(NamedTuple):
    slab_bytes: int
    slabs: int


class Refused(NamedTuple):
    why: str


# From an engine to the coordinator.


class Claim(NamedTuple):
    """Propose a model key for the weights that an engine has loaded. The next KeyState has the key that was agreed."""

    weights: Key  # a digest of the parameters and the settings
    model_key: Key


class Clear(NamedTuple):
    """Invalidate all versions of a model. The next KeyState has its new epoch."""

    served_name: str


class EngineHello(NamedTuple):
    """Register as a rank, or start over as one."""

    pid: int
    served: ModelInfo
    address: str  # where a frontend calls it, if it has been told
    dp_rank: int
    pool_bytes: int
    max_batch_size: int
    incarnation: int = 0  # by which an engine that says hello again keeps its rank and its leases
    secret: bytes = b""  # of the last coordinator that it was a rank of
    holds_preempted: bool = True  # whether it keeps a preempted request's KV in the host tier, and so has a grant


LoadRow = tuple[int, int, int, bool, int, int]  # one request's values in the arrays of a Load


class Load(NamedTuple):
    """The requests that an engine has, running or waiting, in order of arrival."""

    prompts: Ints = NO_INTS  # their lengths
    generated: Ints = NO_INTS
    left: Ints = NO_INTS  # at most
    exact: Ints = NO_INTS  # 1 where no token can stop it sooner
    computed: Ints = NO_INTS  # tokens that have KV
    lease_tags: Ints = NO_INTS  # see lease.py
    held_bytes: int = 0
    cached_bytes: int = 0
    steps: int = 0
    paused: bool = False  # or asleep

    @classmethod
    def of(cls, rows: list[LoadRow], held_bytes: int, cached_bytes: int, steps: int, *, paused: bool) -> "Load":
        prompts, generated, left, exact, computed, lease_tags = np.array(rows, np.int64).reshape(-1, 6).T
        return cls(prompts, generated, left, exact, computed, lease_tags, held_bytes, cached_bytes, steps, paused)


class RequestStarted(NamedTuple):
    """A request has been given its first step."""

    request: Request
    salt: str
    adapter: str
    device_tokens: int
    host_tokens: int
    failed_tokens: int  # the hit that a failed load cost it
    session: str = ""  # the client's name for its conversation
    lease_tag: int = NO_TAG


class Hint(NamedTuple):
    """What a request asks for its own blocks, or for those that an earlier request has retained under a name."""

    action: Literal["retain", "release", "invalidate"]
    name: str = ""  # to invalidate with none means the request's own
    ttl_s: float = 0.0  # of a retain


class RequestFinished(NamedTuple):
    """A request that began has ended."""

    handle: int
    generated: int
    could_stop: bool  # a token could have stopped it, and nobody cancelled it
    keys: list[Key]  # of the blocks beyond its prompt's
    hints: tuple[Hint, ...] = ()


class EngineReport(NamedTuple):
    load: Load
    events: list[RequestStarted | RequestFinished]
    changes: list[Change]
    adapters: dict[str, bytes]  # the digests that are new, by name
    counters: dict[str, int]
    model_key: Key = b""  # of the weights that it has now, if it has changed since its hello


class Relayed(NamedTuple):
    """From a host tier to the coordinator: what one of its engines has said, or None once it has gone.

    An Attach is passed on only for an engine that uses the cache and will not register as a rank.
    """

    engine: int
    message: Attach | Claim | Clear | EngineHello | EngineReport | None
    clock: int  # the tier's


class Expel(NamedTuple):
    """From the coordinator to a host tier: end this engine's link, because of what it has sent."""

    engine: int
    why: str


class Reregister(NamedTuple):
    """From a host tier to an engine: the coordinator is new, and needs its hello."""


ForCoordinator = Claim | Clear | EngineHello | EngineReport
ForSlots = host.PrepareStore | host.PrepareLoad | host.Complete | host.ReleaseSuspended | HoldSuspended | Touch
FromConnector = Attach | ForSlots | ForCoordinator | host.Unpin
ToConnector = Attached | Refused | Reregister | host.Grant | host.Slots | host.KeyState | host.Unpin
