"""A rank's process: it owns a pool, runs the engine, and talks to the coordinator and its host tier."""

import asyncio
import gc
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from socket import socket

import torch

from kvtide.core.batch import Batch, Sampled
from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import total
from kvtide.core.pages.keys import model_key
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.host import FromHost, Grant, Unpin
from kvtide.core.protocol.rank import Output, ToRank
from kvtide.core.rank.cache_manager import Actions
from kvtide.core.rank.host_client import HostLost
from kvtide.core.rank.scheduler import AddCounts, CoordinatorChanged, Rank
from kvtide.engines.runner import Pipeline, Runner, describe
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.pool import Pool, free_device_bytes
from kvtide.transfer.background import BackgroundMover
from kvtide.transfer.device import Staging
from kvtide.transfer.open import open_mover
from kvtide_service.actors.group import GroupMember, Rendezvous
from kvtide_service.actors.hosting import Hosted, Load, Loaded, load_rank
from kvtide_service.actors.process import node_listener, run_or_die
from kvtide_service.logs import LogFormat, configure_logs
from kvtide_service.net.stream import Endpoint, Link, accept, dial
from kvtide_service.net.wire import RankHello

RETRY_S = 0.005  # a rank that has work but no batch looks again after this long, if nothing wakes it sooner
REDIAL_S = 0.1


class RankActor:
    """A rank's Ray actor. Steps do not go through Ray. A coordinator that has restarted may repeat any call."""

    def __init__(self, log_format: LogFormat, in_group: tuple[int, int] | None) -> None:
        """`in_group` is its index in an expert-parallel group, and the group's size."""
        configure_logs(log_format)
        self._group = GroupMember(*in_group) if in_group else None
        self._device = ""
        self._loaded: Loaded | None = None
        self._endpoint: Endpoint | None = None

    def ping(self) -> None:
        """Show that the process is alive. Ray's thread answers, so this works in the middle of a step."""

    def pid_in_group(self, failed_pid: int) -> int:
        """Return this process's id if it has joined its group, or else 0. It exits if it is the one that has failed."""
        assert self._group
        if os.getpid() == failed_pid:
            self._group.leave("it has failed to start, or has lost the coordinator's link")
        return os.getpid() if self._group.joined else 0

    def open_group(self) -> Rendezvous:
        assert self._group
        return self._group.open()

    def join_group(self, rendezvous: Rendezvous) -> None:
        assert self._group
        self._group.join(rendezvous)

    def load(self, load: Load) -> int | None:
        """Load the engine. Returns the pool's size, if the engine has allocated it."""
        if self._loaded is None:
            torch.set_num_threads(load.threads)
            self._device = load.device
            if self._group:
                self._group.init_torch(load.device)
            self._loaded = load_rank(load)
        return None if self._loaded.memory is None else len(self._loaded.memory)

    def free_bytes(self, ranks: int) -> int:
        """Return the bytes that the pools of this GPU's `ranks` ranks can share, once each has its mover."""
        return max(0, free_device_bytes(self._device) - ranks * Staging().device_bytes)

    def start(self, config: RankConfig, arena: Geometry, host: Endpoint) -> Endpoint:
        """Build the pool and the engine, start stepping, and return where the coordinator can connect."""
        if self._endpoint is None:
            if self._loaded is None:
                raise ConnectionError("the rank has restarted since it loaded its model")
            pool = Pool(config.layout, config.geometry.size_bytes, self._device, self._loaded.memory)
            hosted = self._loaded.build(pool)
            config = replace(config, async_scheduling=hosted.launch is not None)
            server = RankServer(Rank(config, time.time_ns()), pool, hosted, self._group)
            listener, self._endpoint = node_listener()
            run_or_die("a rank", server.run(listener, self._endpoint.secret, arena, host))
        return self._endpoint


class RankServer:
    """Steps a `Rank` and carries its messages. They are handled between steps, in the same thread, with no lock."""

    def __init__(self, core: Rank, pool: Pool, hosted: Hosted, group: GroupMember | None = None) -> None:
        self._core = core
        self._pool = pool
        self._runner = Runner(core, hosted.apply)
        self._engine = hosted.engine
        self._launch_batch = hosted.launch or self._run_at_once
        self._group = group
        self._pipeline = Pipeline(self._runner, self._launch) if hosted.launch else None
        self._last_result_ns = 0
        try:
            self._runner.probe(self._engine.forward)
        except Exception as error:
            raise InputError(f"the engine cannot run one token: it raised {describe(error)}") from error
        if group:
            hosted = hosted._replace(identity=group.identity(hosted.identity))
            self._launch_batch = group.synchronize(self._launch_batch, hosted.forward_empty)
        key = model_key(core.config.layout, hosted.identity)
        weights = model_key(replace(core.config.layout, block_size=1), hosted.identity)
        self._hello = RankHello(
            core.incarnation,
            os.getpid(),
            core.config.max_tokens,
            key,
            hosted.eos_tokens,
            hosted.cannot_shift,
            weights,
            hosted.gives_logprobs,
            hosted.cannot_seed,
        )
        # Each thread has a current stream of its own, and the engine may have changed this one's.
        self._stream = torch.cuda.current_stream(pool.device) if pool.bytes.is_cuda else None
        self._coordinator: Link | None = None
        self._host: Link | None = None
        self._mover: BackgroundMover | None = None
        self._woken = asyncio.Event()

    async def run(self, listener: socket, secret: bytes, arena: Geometry, host: Endpoint) -> None:
        if self._stream:
            torch.cuda.set_stream(self._stream)
        await asyncio.gather(
            accept(listener, secret, self._serve_coordinator), self._use_host(arena, host), self._step()
        )

    async def _step(self) -> None:
        loop = asyncio.get_running_loop()
        if self._group:
            self._group.wake = lambda: loop.call_soon_threadsafe(self._woken.set)
        while True:
            self._woken.clear()
            actions = self._runner.plan(time.monotonic())
            self._send([], actions)
            if (outputs := self._advance(actions.batch)) is not None:
                self._send(outputs, self._runner.carry_out(self._core.poll()))
            if outputs is not None or (self._group and self._group.run_empty_pass()):
                # The loop polls its sockets on the first pass, and runs what it found only after this task.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            else:
                retry = loop.call_later(RETRY_S, self._woken.set) if self._core.busy else None
                await self._woken.wait()
                if retry:
                    retry.cancel()

    def _advance(self, batch: Batch | None) -> list[Output] | None:
        """Run the batch, or finish a step in flight. Returns None if there is neither."""
        if self._pipeline:
            return self._pipeline.advance(batch) if batch or self._pipeline.busy else None
        return self._runner.run(batch, lambda part: self._launch(part)()) if batch else None

    def _run_at_once(self, batch: Batch) -> Callable[[], Sampled]:
        sampled = self._engine.forward(batch)
        return lambda: sampled

    def _launch(self, batch: Batch) -> Callable[[], Sampled]:
        """Launch a batch, and time prefills. Their rate tells the coordinator whether a remote fetch is faster."""
        launched_ns = time.perf_counter_ns()
        wait = self._launch_batch(batch)

        def timed() -> Sampled:
            sampled = wait()
            began_ns = max(launched_ns, self._last_result_ns)  # it may have waited for the step before
            self._last_result_ns = time.perf_counter_ns()
            if (tokens := total(batch.counts)) > 2 * len(batch.counts):
                self._core.handle(AddCounts({"prefill_tokens": tokens, "prefill_ns": self._last_result_ns - began_ns}))
            return sampled

        return timed

    def _send(self, outputs: list[Output], actions: Actions) -> None:
        if self._host and actions.to_host:
            self._host.send(actions.to_host)
        if self._coordinator:
            self._coordinator.send([*outputs, actions.report] if actions.report else outputs)

    async def _serve_coordinator(self, sock: socket) -> None:
        if self._coordinator:
            self._coordinator.close()
        link = self._coordinator = await Link.over(sock, self._from_coordinator)
        self._core.handle(CoordinatorChanged())
        link.send([self._hello])
        self._woken.set()
        await link.closed.wait()
        if self._coordinator is link:
            self._coordinator = None
            self._core.handle(CoordinatorChanged())
            self._woken.set()

    def _from_coordinator(self, messages: list[ToRank]) -> None:
        for message in messages:
            self._core.handle(message)
        self._woken.set()

    async def _use_host(self, geometry: Geometry, endpoint: Endpoint) -> None:
        """Stay connected to the node's host tier. Without one the rank goes on, and recomputes what it cannot keep."""
        loop = asyncio.get_running_loop()
        pools = [self._pool.pages(group) for group in range(len(self._pool.layout.groups))]

        def wake() -> None:
            loop.call_soon_threadsafe(self._woken.set)

        while True:
            sock = None
            with suppress(OSError):
                sock, (fd,) = await asyncio.to_thread(dial, endpoint)
            if sock is None:
                await asyncio.sleep(REDIAL_S)
                continue
            arena = Arena(fd, *geometry)
            self._runner.mover = self._mover = open_mover(pools, arena, wake)
            self._host = await Link.over(sock, self._from_host)
            await self._host.closed.wait()
            self._mover.close()
            arena.close()
            self._runner.mover = self._mover = self._host = None
            self._core.handle(HostLost())
            gc.collect()  # the next host tier assumes that a rank that connects has unmapped the old arena
            self._woken.set()

    def _from_host(self, messages: list[FromHost | Unpin]) -> None:
        for message in messages:
            if isinstance(message, Unpin):
                if self._mover and self._host:
                    self._mover.shrink(message.slabs)
                    self._host.send([message])
                continue
            if isinstance(message, Grant) and self._mover:
                self._mover.grow(message.slabs)
            self._core.handle(message)
        self._woken.set()
