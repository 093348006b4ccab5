"""A rank's part in an expert-parallel group, in which every forward pass needs every rank.

Each rank counts its passes. One that has a batch tells the others up to which count to run, and they run empty passes
to reach it. So all stop at the same count without a vote, and a group with no work waits on its sockets.

The counts travel over links between rank 0 and each other rank. A rank exits when one of its links closes, so the end
of any process ends all of them, even in the middle of a collective. Ray then restarts them, and they form a new group.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from kvtide.core.batch import Batch, Sampled
from kvtide.core.pages.keys import digest
from kvtide.engines.runner import Launch
from kvtide.errors import InputError, NotFiniteError
from kvtide_service.actors.process import die, node_address, node_listener, run_or_die
from kvtide_service.net.sockets import close_if_unreachable, interface_of
from kvtide_service.net.stream import Endpoint, Link, accept, dial

log = logging.getLogger(__name__)

T = TypeVar("T")
PASSES_AHEAD = 8  # that a rank asks for at once. It asks again halfway, so that no pass waits for a message
SILENT_S = 10  # after which the kernel closes a link to a node that does not answer
PEER_EXIT_S = 1.0  # a pass that fails because another rank has died is followed by a closed link within this time
TORCH_TIMEOUT = timedelta(days=1)  # the coordinator decides when a rank hangs, by --hung-s


class Rendezvous(NamedTuple):
    """Where rank 0 listens."""

    links: Endpoint
    store: tuple[str, int]


class GroupMember:
    """The links have a thread of their own, since the rank's other threads block in collectives."""

    def __init__(self, index: int, size: int) -> None:
        self.wake: Callable[[], object] = lambda: None  # called from the links' thread when there are passes to run
        self._index = index
        self._size = size
        self._rendezvous: Rendezvous | None = None
        self._store: TCPStore | None = None
        self._loop: asyncio.AbstractEventLoop
        self._forward_empty: Callable[[], None]
        self._links: list[Link] = []
        self._passes = 0  # begun. Only the compute thread writes it
        self._target = 0  # the count of passes that all ranks must reach. Only the links' thread writes it

    # Forming the group.

    @property
    def joined(self) -> bool:
        """Rank 0 has joined only once all others have, since it cannot tell them its address while it loads."""
        return len(self._links) == (1 if self._index else self._size - 1)

    def open(self) -> Rendezvous:
        """On rank 0, start listening for the others."""
        if self._rendezvous is None:
            listener, links = node_listener()
            for_store, _ = node_listener()  # given only an address, torch would listen on every interface
            host, port = for_store.getsockname()[:2]
            self._store = TCPStore(
                host, port, None, True, TORCH_TIMEOUT, wait_for_workers=False, master_listen_fd=for_store.detach()
            )
            self._rendezvous = Rendezvous(links, (host, port))
            run_or_die("the group's links", accept(listener, links.secret, self._serve))
        return self._rendezvous

    def join(self, rendezvous: Rendezvous) -> None:
        """On another rank, connect to rank 0. Raises OSError if that process has gone."""
        if self._rendezvous is None:
            sock, _ = dial(rendezvous.links)
            self._rendezvous = rendezvous
            run_or_die("the group's link", self._serve(sock))

    def init_torch(self, device: str) -> None:
        """Make the ranks torch.distributed's default process group. Blocks until all have called it."""
        if not (self.joined and self._rendezvous):
            raise ConnectionError("the rank has restarted since it joined its group")
        # Gloo and NCCL take an interface's name. Without one they choose for themselves where to listen.
        if (interface := interface_of(address := node_address())) is None:
            advice = "Start Ray with --node-ip-address"
            raise InputError(f"no network interface has this node's address, {address}. {advice}.")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        store = self._store or TCPStore(*self._rendezvous.store, timeout=TORCH_TIMEOUT)
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, timeout=TORCH_TIMEOUT, world_size=self._size, rank=self._index, store=store)

    def identity(self, own: bytes) -> bytes:
        """Return the identity of the whole model, given that of this rank's weights. Every rank must call it."""
        identities = [b""] * self._size
        dist.all_gather_object(identities, own)
        return own if len(set(identities)) == 1 else digest(*identities)

    def leave(self, why: str) -> NoReturn:
        log.warning("rank %d restarts with its group: %s", self._index, why)
        os._exit(1)

    # Stepping.

    def synchronize(self, launch: Launch, forward_empty: Callable[[], None] | None) -> Launch:
        """Return a `launch` that has the other ranks run each of its passes too."""
        if forward_empty is None:
            raise InputError("--expert-parallel needs an engine with `forward_empty`, a pass with no batch.")
        self._forward_empty = forward_empty

        def synchronized_launch(batch: Batch) -> Callable[[], Sampled]:
            self._passes += 1
            if self._passes + PASSES_AHEAD // 2 > self._target:
                self._loop.call_soon_threadsafe(self._extend, [self._passes + PASSES_AHEAD])
            return partial(self._or_die, self._or_die(partial(launch, batch)))

        return synchronized_launch

    def run_empty_pass(self) -> bool:
        """Run an empty pass if another rank has asked for one more. Returns whether it has."""
        if self._passes >= self._target:
            return False
        self._passes += 1
        self._or_die(self._forward_empty)
        return True

    def _or_die(self, call: Callable[[], T]) -> T:
        """End the process if the engine raises. It may have left a pass halfway, so the ranks are out of step."""
        try:
            return call()
        except NotFiniteError:  # it comes from sampling, after the pass
            raise
        except Exception as error:
            time.sleep(PEER_EXIT_S)  # so that only the rank at fault logs a traceback
            die(f"rank {self._index}", error)

    # The links' thread.

    async def _serve(self, sock: socket.socket) -> None:
        if self.joined:
            self.leave("another rank has been replaced")
        self._loop = asyncio.get_running_loop()
        close_if_unreachable(sock, SILENT_S)
        link = await Link.over(sock, self._extend)
        self._links.append(link)
        await link.closed.wait()
        self.leave("another rank has stopped")

    def _extend(self, targets: list[int]) -> None:
        if max(targets) > self._target:
            self._target = max(targets)
            for link in self._links:
                link.send([self._target])
            self.wake()
