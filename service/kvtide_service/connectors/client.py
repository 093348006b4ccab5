"""A connector's connection to its node's host tier. It runs in its own thread, so that no engine step blocks on it."""

import asyncio
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvtide.core.protocol.connector import Attach, Claim
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide_service.connectors.copier import Copier
from kvtide_service.connectors.identity import KeyContext
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.session import Session
from kvtide_service.net.socket_file import check_folder
from kvtide_service.net.stream import Link, RefusedError, dial, engine_endpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

DIAL_S, REDIAL_S = 2.0, 0.25
HEARTBEAT_S = 1.0
REFUSED_REDIAL_S = 2.0  # often enough for the host tier to keep reporting its refusal
SETTLE_S = 10.0
MAX_UNREAD = 256  # ended sessions whose last key context is kept until an idle engine reads it

ABSENT = "nothing listens there. The engine goes on without it. Run `kvtide serve --engine none` on this node."
REJECTED = "it has hung up. The kvtide service may be too old for this connector: upgrade it."
DENIED = (
    "this process may not use it. Run both as the same user, or give kvtide a socket file and a --socket-group that "
    "this process is in."
)
LOST = "its host tier has gone. The engine goes on without it."


class Client:
    """Keeps a session open whenever the host tier is reachable. A client that is given `pools` can also copy pages."""

    def __init__(self, options: Options, attach: Attach, pools: Sequence[Tensor] = ()) -> None:
        self.counters: Counter[str] = Counter()  # of its copies
        self._options = options
        self._attach = attach
        self._pools = pools
        self._session: Session | None = None
        self._ended: deque[KeyContext] = deque(maxlen=MAX_UNREAD)
        self._claim: Claim | None = None
        self._settled = threading.Event()
        self._problem = ""  # the last that was logged
        self._posted: dict[Future[Any], Callable[[], Coroutine[Any, Any, Any]]] = {}  # work that has yet to start
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="kvtide-connector", daemon=True)
        self._thread.start()

    @property
    def session(self) -> Session | None:
        """The open session, or None while the host tier is absent or does not answer."""
        session = self._session
        return session if session and not session.silent else None

    def key_contexts(self) -> list[KeyContext]:
        """Return the final key context of each session that has ended since the last call, and the open one's."""
        session = self._session
        return [self._ended.popleft() for _ in range(len(self._ended))] + ([session.key_context] if session else [])

    def claim(self, claim: Claim | None) -> None:
        """Propose a model key for the engine's weights, to every coordinator whose KeyState has none for them."""
        self._claim = claim
        self._loop.call_soon_threadsafe(self._send_claim)

    def settle(self) -> None:
        """Wait for the first attempt to connect to end, so that the engine's first request can use the host tier."""
        self._settled.wait(SETTLE_S)

    def post(self, work: Callable[[], Coroutine[Any, Any, T]]) -> "Future[T | None]":
        """Run `work` in the client's thread, at the next `flush` or heartbeat. The result is None if it raises."""
        future: Future[T | None] = Future()
        self._posted[future] = work
        return future

    def tell(self, session: Session, message: object) -> None:
        """Send a message that has no answer. Only the engine's thread calls this, and it need not `flush`."""
        self._loop.call_soon_threadsafe(session.send, message)

    def flush(self) -> None:
        """Start the work that has been posted so far."""
        if self._posted:
            self._loop.call_soon_threadsafe(self._start, list(self._posted))

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._main.cancel)
            self._thread.join()

    def _start(self, futures: list[Future[Any]]) -> None:
        for future in futures:
            if work := self._posted.pop(future, None):
                task = self._loop.create_task(_run_into(future, work))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.remove)

    def _send_claim(self) -> None:
        session, claim = self._session, self._claim
        if session and claim and claim.weights not in session.key_context.model_keys:
            session.send(claim)

    def _run(self) -> None:
        if self._pools and self._pools[0].is_cuda:  # a new thread starts on GPU 0, and would make a context there
            torch.cuda.set_device(self._pools[0].device)
        with asyncio.Runner(loop_factory=lambda: self._loop), suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._main)

    async def _stay_connected(self) -> None:
        while True:
            try:
                problem = await self._connect()
            except ConnectionRefusedError as error:
                problem = ABSENT if error.errno else REJECTED
            except FileNotFoundError:
                problem = ABSENT
            except PermissionError:
                problem = DENIED
            except (RefusedError, InputError) as error:
                problem = str(error)
            except Exception as error:
                problem = repr(error)
            if problem != self._problem:
                log.warning("cannot use kvtide at socket %r: %s", self._options.socket, problem)
            self._problem = problem
            self._settled.set()
            await asyncio.sleep(REDIAL_S if problem in (ABSENT, LOST) else REFUSED_REDIAL_S)

    async def _connect(self) -> str:
        """Run one session. Returns why it has ended."""
        with ExitStack() as arenas, ExitStack() as stack:
            if self._options.socket.startswith("/"):
                check_folder(Path(self._options.socket))
            sock, fds = dial(engine_endpoint(self._options.socket), DIAL_S)
            for fd in fds:
                stack.callback(os.close, fd)
            session = Session(self._options.wait_s)
            session.link = Link(session.receive, later_release=True)
            await session.link.open(sock)
            stack.callback(session.end)
            await session.until(lambda: session.ops.grant.incarnation)  # the tier speaks first
            session.send(self._attach)
            await session.until(lambda: session.key_context.key_state.version or session.refusal)
            if session.geometry is None or not session.key_context.key_state.version:
                return session.refusal or LOST
            if self._pools:
                arena = arenas.enter_context(closing(Arena(os.dup(fds[0]), *session.geometry)))
                session.copier = Copier(self._pools, arena, self.counters)
                session.copier.mover.grow(session.ops.grant.slabs)
            self._session = session
            stack.callback(setattr, self, "_session", None)
            stack.callback(lambda: self._ended.append(session.key_context))
            self._settled.set()
            level = logging.WARNING if self._problem else logging.INFO
            self._problem = ""
            log.log(level, "connected to kvtide at socket %r", self._options.socket)
            stack.callback(asyncio.create_task(self._heartbeat(session)).cancel)
            await session.link.closed.wait()
            return session.refusal or LOST

    async def _heartbeat(self, session: Session) -> None:
        """Send an empty look-up now and then, so that a hung tier is noticed before a request waits for it."""
        while True:
            self._send_claim()
            await asyncio.sleep(HEARTBEAT_S)
            self.flush()  # an engine that has stopped stepping may have left its last stores
            if not session.silent:
                await session.peek([])


async def _run_into(future: Future[T | None], work: Callable[[], Coroutine[Any, Any, T]]) -> None:
    result = None
    try:
        result = await work()
    except Exception:
        log.exception("kvtide's connector has failed. The engine goes on.")
    finally:
        future.set_result(result)
