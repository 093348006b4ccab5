"""Export and Import: a prefix's KV as a stream, from one service's tiers into another's."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

import numpy as np
from grpc import StatusCode
from xxhash import xxh3_128

from kvtide.core.coordinator.cluster import NodeView
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.host.batches import batches
from kvtide.core.packing import PackedFormat
from kvtide.core.pages.keys import Key, group_of
from kvtide.core.protocol.host import Fetch, Put
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.transfer.codec import unpack
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import HANDOVER_S, MAX_HANDOVERS, MAX_HANDOVERS_PER_TENANT, PART_BYTES
from kvtide_service.net.page_stream import PageStream
from kvtide_service.net.stream import Endpoint

T = TypeVar("T")
PIECE_BYTES = 8 << 20


class ExportMethods:
    """The stream has the pages that a sequence needs to continue from the prefix's end, uncompressed and in order.

    Pages move to and from the host tier 8 MiB at a time, so that the tier never holds a slot for a slow caller.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = ThreadPoolExecutor(MAX_HANDOVERS, "kvtide-handover")
        self._handovers: Counter[str] = Counter()

    @property
    def _model(self) -> ServedModel:
        """A service with hosted ranks has only one."""
        return self._runtime.model_named()

    async def Export(self, request: pb.PromptRequest, caller: Caller) -> None:
        self._runtime.check_hosted()
        core, model = self._runtime.core, self._model
        scope, hashed = self._runtime.rules(request.prompt.model).hashed(caller.tenant, request.prompt)
        rank, tokens = model.best_hit(hashed.keys)
        if rank is None or not tokens:
            await caller.write(pb.KVPart(header=self._header(request.prompt, hashed, 0)))
            return
        with self._open_transfer(caller.tenant, node := rank.node) as stack:
            await self._runtime.wait_for(core.cache_ops.copy_out(scope, hashed.keys, rank), "export")
            # The host tier answers a Stage only after it has reported the new keys.
            await self._runtime.wait_for(core.cache_ops.stage(scope, hashed.keys, rank))
            prefix = Prefix.whole(hashed.keys, model.footprint)
            match = core.cluster.directory.match(prefix, model.footprint, exact=True)
            tokens = match.tokens(node.host_tier | node.disk_tier)
            pages, header = await self._connect(stack, node), self._header(request.prompt, hashed, tokens)
            keys, digest = self._needed(hashed, tokens), _digest(header)
            await _within_deadline(caller.write(pb.KVPart(header=header)))
            for piece in batches(self._sizes(keys), PIECE_BYTES):
                await _within_deadline(_write(caller, await self._run(self._fetch_raw, pages, keys[piece]), digest))

    async def Import(self, parts: AsyncIterator[pb.KVPart], caller: Caller) -> pb.ImportResponse:
        self._runtime.check_hosted()
        runtime, footprint, first = self._runtime, self._model.footprint, await _within_deadline(anext(parts, None))
        if first is None or not first.HasField("header") or first.data:
            raise invalid("the first part must have the header, and no data.")
        self._check(header := first.header)
        if not (header.prompt.packed_tokens or header.prompt.token_ids):
            return pb.ImportResponse()
        scope, hashed = runtime.rules().hashed(caller.tenant, header.prompt)
        if len(hashed.tokens) != len(hashed.keys) * footprint.block_size:
            raise invalid("the header's prompt is not whole blocks, or the service runs with --no-prefix-reuse.")
        ranks = runtime.core.cluster.ranks.values()
        open_ranks = [rank for rank in ranks if rank.node.state.host.total and not rank.node.draining]
        if not open_ranks:
            raise error_for(StatusCode.UNAVAILABLE, "no node has a host tier to import into")
        node, keys = min(open_ranks, key=lambda rank: rank.load).node, self._needed(hashed, len(hashed.tokens))
        sizes = self._sizes(keys)
        if sum(sizes) > node.state.host.total:
            room = f"{sum(sizes):,} bytes, and the host tier has {node.state.host.total:,}"
            raise error_for(StatusCode.RESOURCE_EXHAUSTED, f"the prefix takes {room}. Raise --host-size.")
        with self._open_transfer(caller.tenant, node) as stack:
            pages, stream = await self._connect(stack, node), _VerifiedParts(parts, header)
            for piece in batches(sizes, PIECE_BYTES):
                await self._run(
                    _put, pages, keys[piece], await _within_deadline(stream.read(sizes[piece])), hashed.label
                )
            await _within_deadline(stream.end())
        if runtime.events:
            runtime.events.learn(scope, hashed, footprint)
        runtime.request_log.controlled("import", sum(sizes))
        return pb.ImportResponse(tokens=len(hashed.tokens), size_bytes=sum(sizes))

    @contextmanager
    def _open_transfer(self, tenant: str, node: NodeView) -> Iterator[ExitStack]:
        """Count an export or import against the limits, and turn a failure of the host tier into UNAVAILABLE."""
        if self._handovers[tenant] >= MAX_HANDOVERS_PER_TENANT or self._handovers.total() >= MAX_HANDOVERS:
            raise error_for(StatusCode.RESOURCE_EXHAUSTED, "too many exports and imports are open. Try again later.")
        self._handovers[tenant] += 1
        try:
            with ExitStack() as stack:
                yield stack
        except OSError as error:
            if isinstance(error, KVTideError):
                raise
            cause = f"the host tier of node {node.name[:8]} is full or has failed: {error}"
            raise error_for(StatusCode.UNAVAILABLE, cause) from None
        finally:
            self._handovers[tenant] -= 1

    async def _connect(self, stack: ExitStack, node: NodeView) -> PageStream:
        if node.address is None:
            raise ConnectionRefusedError("it is restarting")
        return stack.enter_context(closing(await self._run(PageStream.to, Endpoint(*node.address[:2]), HANDOVER_S)))

    def _needed(self, hashed: Request, tokens: int) -> list[Key]:
        footprint = self._model.footprint
        return Prefix.whole(hashed.keys, footprint).select(footprint.live(tokens))

    def _sizes(self, keys: list[Key]) -> list[int]:
        return [self._model.footprint.page_bytes[group_of(key)] for key in keys]

    def _fetch_raw(self, pages: PageStream, keys: list[Key]) -> bytes:
        pages.send_message(Fetch(keys))
        sizes = pages.receive_sizes(keys)
        slots, raw = [np.empty(size, np.uint8) for size in sizes], []
        if not (all(sizes) and all(pages.receive_pages(keys, sizes, [slot.data for slot in slots]))):
            raise ConnectionAbortedError("a page was evicted meanwhile, or damaged")
        for slot, page_bytes in zip(slots, self._sizes(keys), strict=True):
            form = PackedFormat.of(page_bytes) if len(slot) < page_bytes else None
            raw.append((unpack(slot, form) if form else slot).data)
        return b"".join(raw)

    def _header(self, asked: pb.Prompt, hashed: Request, tokens: int) -> pb.KVHeader:
        prompt = pb.Prompt(packed_tokens=hashed.tokens[:tokens].tobytes(), salt=asked.salt, adapter=asked.adapter)
        return pb.KVHeader(prompt=prompt, model_key=self._model.model_key, layout=self._layout())

    def _layout(self) -> str:
        layout = self._model.footprint.layout
        pages = " + ".join(f"{size:,}" for size in layout.page_bytes)
        return f"{layout.kv_dtype} KV in blocks of {layout.block_size} tokens, with pages of {pages} bytes"

    def _check(self, header: pb.KVHeader) -> None:
        if header.model_key != self._runtime.rules().model.model_key:
            theirs, ours = header.layout[:200], self._layout()
            cause = "comes from other weights or model settings" if theirs == ours else f"is {theirs!r}, not {ours}"
            raise error_for(StatusCode.FAILED_PRECONDITION, f"the export does not fit this service: it {cause}.")

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


class _VerifiedParts:
    """Reads the pages of an Import, and returns no data before its checksum has been verified."""

    def __init__(self, parts: AsyncIterator[pb.KVPart], header: pb.KVHeader) -> None:
        self._parts, self._digest, self._left = parts, _digest(header), memoryview(b"")

    async def read(self, sizes: list[int]) -> list[memoryview]:
        return [await self._page(size) for size in sizes]

    async def _page(self, size: int) -> memoryview:
        pieces = []
        while size:
            self._left = self._left or await self._next()
            pieces.append(self._left[:size])
            self._left, size = self._left[size:], size - len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    async def end(self) -> None:
        if self._left or await anext(self._parts, None) is not None:
            raise invalid("the stream goes on beyond its prefix's last page.")

    async def _next(self) -> memoryview:
        if (part := await anext(self._parts, None)) is None or not (data := part.data):
            raise invalid("the stream ends before its prefix's last page.")
        self._digest.update(data)
        if self._digest.digest() != part.checksum:
            raise error_for(StatusCode.DATA_LOSS, "a part is damaged, out of order, or of another prompt.")
        return memoryview(data)


async def _write(caller: Caller, data: bytes, digest: xxh3_128) -> None:
    for start in range(0, len(data), PART_BYTES):
        digest.update(part := data[start : start + PART_BYTES])
        await caller.write(pb.KVPart(data=part, checksum=digest.digest()))


def _put(pages: PageStream, keys: list[Key], contents: list[memoryview], label: int) -> None:
    pages.send_message(Put(keys, list(map(len, contents)), label))
    pages.send_pages(keys, contents)
    if pages.receive_count() < len(keys):
        raise ConnectionAbortedError("it kept only a part")


def _digest(header: pb.KVHeader) -> xxh3_128:
    return xxh3_128(header.model_key + header.prompt.packed_tokens)


async def _within_deadline(step: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(step, HANDOVER_S)
    except TimeoutError:
        cause = f"the stream has moved under 8 MiB in {HANDOVER_S:g} s."
        raise error_for(StatusCode.DEADLINE_EXCEEDED, cause) from None
