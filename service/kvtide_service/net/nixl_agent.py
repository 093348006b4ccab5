"""A host tier's NIXL agent: the arena's registration, and the peers that it reads from. Its methods block."""

import ctypes
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import nixl_cu12._bindings as nixl  # the public wrapper cannot set `pthrDelay`, so its progress thread spins
import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.memory.arena import Arena
from kvtide_service.net.sockets import interface_of

log = logging.getLogger(__name__)

IDLE_WAKE_US = 50_000  # the progress thread wakes for any traffic, and this often without
RETRY_S = 60.0  # after NIXL has failed with a peer, for how long its pages come by TCP
FORGET_S = 600.0  # a peer that has not been read from for so long is disconnected

# NIXL's exceptions have no base class of their own.
_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for name, kind in vars(nixl).items() if name.endswith("Error")),
)


class Regions(NamedTuple):
    """What a peer needs in order to read some pages."""

    agent: str
    generation: int  # incremented when slabs are released, since a slab that is registered again has a new remote key
    metadata: bytes  # how to reach the agent, and the remote keys of the pages' slabs
    addresses: Ints


@dataclass
class Remote:
    """Another host tier's agent."""

    name: str
    generation: int
    readers: int = 0
    used_s: float = field(default_factory=time.monotonic)
    avoid_until_s: float = 0.0


class NixlAgent:
    """A `HostMemory` that keeps exactly the committed slabs of an arena registered.

    Raises OSError if UCX has no device. `tcp_address` makes it use TCP, on that address's interface, in place of RDMA.
    """

    def __init__(self, arena: Arena, tcp_address: str | None) -> None:
        _set_environment(tcp_address)
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = IDLE_WAKE_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self.name = secrets.token_hex(16)
        with _as_os_error():
            self._agent = nixl.nixlAgent(self.name, config)
            self._agent.createBackend("UCX", {})
        self.bytes = arena.bytes
        self._arena = arena
        self._base = arena.bytes.ctypes.data
        self._lock = threading.Lock()
        self._registered: set[int] = set()
        self._generation = 0
        self._all_registered = True  # False once a slab could not be registered. The tier then uses TCP
        self._remotes: dict[str, Remote] = {}

    def has_room(self) -> bool:
        return self._arena.has_room()

    def try_commit(self, slab: int) -> bool:
        if not self._arena.try_commit(slab):
            return False
        if self._all_registered and slab not in self._registered:
            try:
                with _as_os_error():
                    self._agent.registerMem(self._slabs([slab]))
                self._registered.add(slab)
            except OSError as error:
                self._all_registered = False
                advice = "Raise its limit on locked memory (ulimit -l, or the capability IPC_LOCK)"
                log.error("the host tier fetches by TCP, as NIXL cannot register its memory: %s. %s.", error, advice)
        return True

    def release(self, first_slab: int) -> None:
        """Deregister the slabs first, or a network card would keep their memory pinned."""
        if released := sorted(slab for slab in self._registered if slab >= first_slab):
            self._agent.deregisterMem(self._slabs(released))
            self._registered.difference_update(released)
            self._generation += 1
        self._arena.release(first_slab)

    def describe(self, pages: Sequence[memoryview]) -> Regions | None:
        """Return where a peer finds these pinned pages, or None if they must go by TCP."""
        if not self._all_registered:
            return None
        addresses = addresses_of(pages)
        slabs = np.unique((addresses - self._base) // self._arena.slab_bytes).tolist()
        with _as_os_error():
            metadata = self._agent.getLocalPartialMD(self._slabs(slabs), True)
        return Regions(self.name, self._generation, metadata, addresses)

    def connect(self, regions: Regions) -> Remote | None:
        """Prepare to read these regions, until `disconnect`. Returns None if the pages must come by TCP."""
        with self._lock:
            now_s = time.monotonic()
            self._forget_unused(regions, now_s)
            remote = self._remotes.setdefault(regions.agent, Remote(regions.agent, regions.generation))
            if not self._all_registered or remote.generation != regions.generation or now_s < remote.avoid_until_s:
                return None
            try:
                with _as_os_error():
                    self._agent.loadRemoteMD(regions.metadata)
            except OSError as error:
                self.avoid(remote, str(error))
                return None
            remote.readers += 1
            remote.used_s = now_s
            return remote

    def disconnect(self, remote: Remote) -> None:
        with self._lock:
            remote.readers -= 1

    def avoid(self, remote: Remote, why: str) -> None:
        """Fetch from this peer by TCP for a while, which may work where RDMA does not."""
        if time.monotonic() >= remote.avoid_until_s:
            log.warning("another node's pages will come by TCP for %g s, as NIXL has failed: %s", RETRY_S, why)
        remote.avoid_until_s = time.monotonic() + RETRY_S

    def start_read(self, remote: Remote, sources: Ints, targets: Ints, sizes: Ints) -> int:
        """Return the read's handle. The targets may be written until `has_ended` returns True or raises."""
        with _as_os_error():
            lists = (nixl.nixlXferDList(nixl.DRAM_SEG, _descriptors(side, sizes)) for side in (targets, sources))
            read: int = self._agent.createXferReq(nixl.NIXL_READ, *lists, remote.name)
            try:
                self._agent.postXferReq(read)
            except _ERRORS:
                self._release(read)
                raise
            return read

    def has_ended(self, read: int) -> bool:
        """Raises OSError if it has failed. There is no way to cancel a read: releasing its handle does not stop it."""
        try:
            with _as_os_error():
                if self._agent.getXferStatus(read) == nixl.NIXL_IN_PROG:
                    return False
        except OSError:
            self._release(read)
            raise
        self._release(read)
        return True

    def _release(self, read: int) -> None:
        with suppress(*_ERRORS):  # NIXL reports a lost peer here too
            self._agent.releaseXferReq(read)

    def _forget_unused(self, regions: Regions, now_s: float) -> None:
        """Drop the peers that have long been idle, and this one if its remote keys are outdated."""
        for name, remote in list(self._remotes.items()):
            outdated = name == regions.agent and remote.generation != regions.generation
            if not remote.readers and (outdated or now_s > remote.used_s + FORGET_S):
                del self._remotes[name]
                with suppress(*_ERRORS):  # NIXL itself drops a peer that has failed
                    self._agent.invalidateRemoteMD(name)

    def _slabs(self, slabs: list[int]) -> Any:
        size = self._arena.slab_bytes
        return nixl.nixlRegDList(nixl.DRAM_SEG, [(self._base + slab * size, size, 0, "") for slab in slabs])


def addresses_of(pages: Sequence[memoryview]) -> Ints:
    return np.array([ctypes.addressof(ctypes.c_char.from_buffer(page)) for page in pages], np.int64)


def _descriptors(addresses: Ints, sizes: Ints) -> Any:
    """[pages, 3] Each page's address, size and device."""
    return np.stack([addresses, sizes, np.zeros_like(sizes)], axis=1).astype(np.uint64)


def _set_environment(tcp_address: str | None) -> None:
    """Set the variables that NIXL and UCX read, overriding any that were meant for the engines on this node.

    UCX's TCP port checks neither who calls nor what memory is asked for, so no inherited variable may open it.
    """
    for name in "NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT":  # an agent would connect to these metadata servers
        os.environ.pop(name, None)
    os.environ["NIXL_TELEMETRY_ENABLE"] = "n"  # its Prometheus exporter would take the engine's port
    os.environ["UCX_TLS"] = "tcp" if tcp_address else "ib"
    os.environ["UCX_RCACHE_ENABLE"] = "n"  # its cache of registrations would keep released slabs pinned
    if tcp_address:
        os.environ["UCX_NET_DEVICES"] = interface_of(tcp_address) or "lo"


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        raise OSError(str(error)) from None
