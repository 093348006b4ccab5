"""What the connector knows of one of vLLM's requests."""

import re
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvtide.core.pages.arrays import as_blocks
from kvtide.core.pages.footprint import UNBOUNDED
from kvtide.core.pages.keys import Key, digest, link
from kvtide.core.protocol.connector import HoldSuspended, LoadRow
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import ReleaseSuspended, Slots
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.session import Session


class Lookup(NamedTuple):
    """A look-up in the host tier, of every group's pages in a range of blocks."""

    blocks: range
    asked_s: float
    session: Session
    hold: Future[Slots | None]


@dataclass(slots=True, eq=False)
class Sequence:
    request: Any
    handle: int
    scope: Scope
    arrival_s: float
    lease_tag: int
    label: int = 0
    root: Key = b""
    shared: bool = False  # other engines compute the same root, so its blocks are stored and looked up
    keys: list[Key] = field(default_factory=list)
    lookup: Lookup | None = None
    stale_s: float = 0.0  # when to look again, if it is still waiting
    loadable: range = range(0)  # the blocks of the hit that vLLM was last told of
    loading: bool = False  # kvtide is loading them, and not another connector
    recorded: int = 0  # blocks that have been stored or skipped since vLLM last allocated its pages
    computed: int = 0  # tokens that had KV after its last step
    preempted: bool = False  # it has been preempted, and has had no step since
    stored_by_s: float = 0.0  # a look-up before this time may have been ahead of its stores
    held_in: Session | None = None  # the session whose host tier holds its pages while it is preempted
    began: bool = False  # it has been given pages, so its root is fixed
    announced: bool = False  # the coordinator has been told of its first step
    device_tokens: int = 0
    host_tokens: int = 0
    failed_tokens: int = 0

    @property
    def max_tokens(self) -> int:
        """The request's limit, clamped, since vLLM's offline interface takes any number."""
        return max(1, min(int(self.request.max_tokens), UNBOUNDED))

    @property
    def has_exact_length(self) -> bool:
        """Whether no token can stop it before `max_tokens`."""
        sampling = self.request.sampling_params
        if not sampling:  # a pooling request
            return True
        return sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids or sampling.repetition_detection)

    @property
    def skips_connectors(self) -> bool:
        """Whether vLLM ignores a connector's answer for it, even "ask again", as for a request for prompt logprobs."""
        request = self.request
        if hasattr(request, "skip_reading_external_kv"):  # vLLM 0.36
            return bool(request.skip_reading_external_kv)
        return bool(request.skip_reading_prefix_cache)

    def extend(self, blocks: int, block_size: int) -> None:
        """Compute the keys of this many blocks. A piece of media is hashed into the block in which it starts."""
        if (known := len(self.keys)) >= blocks:
            return
        tokens = array("I", self.request.all_token_ids[known * block_size : blocks * block_size])
        contents = as_blocks(np.frombuffer(tokens, np.uint32), block_size).tolist()
        for media in self.request.mm_features:
            place = media.mm_position
            if known <= (block := place.offset // block_size) < blocks:
                contents[block - known] += digest(media.identifier.encode(), b"%d %d" % (place.offset, place.length))
        self.keys += link(self.keys[-1] if known else self.root, contents)

    def release(self) -> None:
        """Give up its look-up, and the pages that the look-up has pinned in the host tier."""
        if self.lookup:
            self.lookup.session.release(self.lookup.hold)
            self.lookup = None

    def hold(self, client: Client, keys: list[Key]) -> None:
        """Have the host tier hold these pages until `end_hold`."""
        if session := client.session:
            self.held_in = session
            client.tell(session, HoldSuspended(self.handle, keys))

    def end_hold(self, client: Client) -> None:
        if self.held_in:
            client.tell(self.held_in, ReleaseSuspended(self.handle, []))
            self.held_in = None

    def stop_sharing(self, client: Client) -> None:
        """Neither store nor load its blocks from now on, because its keys are out of date."""
        self.shared = False
        self.release()
        self.end_hold(client)

    def load(self) -> LoadRow:
        """Return its row of a `Load`."""
        request = self.request
        generated = request.num_output_tokens
        left = max(1, self.max_tokens - generated)
        computed = min(request.num_computed_tokens, request.num_tokens)
        return request.num_prompt_tokens, generated, left, self.has_exact_length, computed, self.lease_tag


def has_keys(request: Any, media_is_hashed: bool) -> bool:
    """Return whether a request's tokens and the digests of its media determine its KV."""
    if request.prompt_embeds is not None or request.resumable:
        return False
    return all(media_is_hashed and re.search(r"[0-9a-f]{64}$", media.identifier) for media in request.mm_features)
