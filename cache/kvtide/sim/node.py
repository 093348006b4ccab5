"""A simulated node: the real host tier and its driver, with jobs and messages that take virtual time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kvtide.core.host.tasks import Job, JobDone, JobLate
from kvtide.core.host.tier import DRIVER, HostConfig, HostTier, PeerCalled
from kvtide.core.packing import RAW
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.host import COORDINATOR, NO_KEY_STATE
from kvtide.memory.host_driver import HostDriver
from kvtide.sim.io import SimDisk, SimStream
from kvtide.sim.world import Link, World

if TYPE_CHECKING:
    from kvtide.sim.cluster import ClusterConfig


class Connection:
    """The two streams between a host tier and a client or the coordinator. Both are cut when either end dies."""

    def __init__(self, node: "SimNode", source: int, deliver: Callable[[Any], None]) -> None:
        self.to_host, self.from_host = (Link(node.world.clock, node.world.message_s) for _ in range(2))
        self._node = node
        self._source = source
        self._deliver = deliver

    def send(self, messages: list[Any]) -> None:
        self.to_host.send(partial(self._node.receive, self._source, messages))

    def answer(self, messages: list[Any]) -> None:
        for message in messages:
            self.from_host.send(partial(self._deliver, message))

    def cut(self) -> None:
        self.to_host.open = self.from_host.open = False

    def hang_up(self) -> None:
        """Tell the host tier that the client's process has exited."""
        if self.to_host.open:
            self.cut()
            self._node.driver.disconnect(self._source)


class SimArena:
    def __init__(self, world: World, size_bytes: int) -> None:
        self.bytes = world.arena(size_bytes)

    def try_commit(self, slab: int) -> bool:
        return True

    def has_room(self) -> bool:
        return True

    def release(self, first_slab: int) -> None:
        pass


class SimNode:
    """One node's host tier and disk. With `ranks` of 0 it serves connectors. Peers use the object as its address."""

    def __init__(self, name: str, config: "ClusterConfig", world: World, ranks: int) -> None:
        self.name = name
        self.world = world
        self.disks = [SimDisk(world, config.disk_bytes)] if config.disk_bytes else []
        self.on_change: Callable[[HostTier], None] = lambda host: None
        self.on_peer: Callable[[], None] = lambda: None  # a peer has called it
        page_bytes = config.rank.layout.page_bytes
        packing = world.packing(page_bytes)
        self._config = HostConfig(packing.geometry(page_bytes, config.host_bytes), page_bytes, ranks, packing)
        if config.connector_slab_bytes:
            geometry = Geometry(config.connector_slab_bytes, config.host_bytes // config.connector_slab_bytes)
            self._config = HostConfig(geometry, (), 0, RAW)
        self._connections: dict[int, Connection] = {}
        self._open_store = config.store
        self._streams: list[SimStream] = []

    @property
    def holder(self) -> str:
        """The name under which the coordinator records that this node has its key state."""
        return f"disk of {self.name}" if self.disks else str(self.host.incarnation)

    def start(self, incarnation: int) -> None:
        """Start an empty host tier in place of any earlier one. Its clients and the coordinator must connect again."""
        for connection in self._connections.values():
            connection.cut()
        while self._streams:
            self._streams.pop().close()
        self._memory = SimArena(self.world, self._config.geometry.size_bytes)
        self.arena = self._memory.bytes
        key_state = self.disks[0].key_state if self.disks else NO_KEY_STATE
        store = self._open_store and self._open_store()
        self.host = HostTier(incarnation, self._config, self._memory, self.disks, key_state, self._dial, store)
        self.driver = HostDriver(self.host, partial(self.world.apply_to_arena, self.arena), self._start_job)
        self._lane_ends_s: dict[object, float] = defaultdict(float)

    def connect(self, source: int, deliver: Callable[[Any], None]) -> Connection:
        """Connect a client, or COORDINATOR in place of any earlier one. `deliver` gets each message for it."""
        if source in self._connections:
            self._connections[source].cut()
        connection = self._connections[source] = Connection(self, source, deliver)
        self.driver.connect(source, connection.answer)
        return connection

    def send(self, message: object) -> None:
        """Send a message from the coordinator to this node."""
        self._connections[COORDINATOR].send([message])

    def receive(self, source: int, messages: list[Any]) -> None:
        self.driver.receive(source, messages)
        self.on_change(self.host)

    def _dial(self, peer: "SimNode") -> SimStream:
        stream = SimStream(self.world)
        self._streams.append(stream)
        peer._streams.append(stream)
        peer.receive(DRIVER, [PeerCalled(stream.other)])
        peer.on_peer()
        return stream

    def _start_job(self, job: Job[Any]) -> None:
        clock = self.world.clock
        if job.lane is self._memory:
            duration_s = self._config.geometry.slab_bytes / self.world.cost.commit_bytes_per_s
        else:
            duration_s = job.delay_s + self.world.io_s()
        end_s = max(clock.now_s, self._lane_ends_s[job.lane]) + duration_s
        if job.lane is not None:
            self._lane_ends_s[job.lane] = end_s
        clock.at(end_s, partial(self._run_job, self.host, job, 0.0))
        if job.timeout_s:
            clock.after(job.timeout_s, partial(self._time_out, self.host, job))

    def _run_job(self, host: HostTier, job: Job[Any], waited_s: float) -> None:
        if host is not self.host:
            return
        busy_until_s = self._disks_busy_until_s()
        done = job.run()
        if isinstance(done.value, BlockingIOError):
            pause_s = max(self.world.cost.message_s, waited_s / 2)
            self.world.clock.after(pause_s, partial(self._run_job, host, job, waited_s + pause_s))
        elif self._disks_busy_until_s() > busy_until_s:  # the job has moved bytes, which queue behind earlier ones
            self.world.clock.at(self._disks_busy_until_s(), partial(self._end_job, host, done))
        else:
            self._end_job(host, done)

    def _disks_busy_until_s(self) -> float:
        return max((disk.busy_until_s for disk in self.disks), default=0.0)

    def _end_job(self, host: HostTier, done: JobDone) -> None:
        if host is self.host:
            self.receive(DRIVER, [done])

    def _time_out(self, host: HostTier, job: Job[Any]) -> None:
        if host is self.host and not job.done:
            self.receive(DRIVER, [JobLate(job)])
