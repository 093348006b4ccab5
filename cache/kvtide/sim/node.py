"""A simulated node: the real host tier, its disk, and the streams to its clients and to the coordinator."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kvtide.core.host.tier import HostTier
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, KeyState, Slots, Stage, ToNode
from kvtide.core.protocol.rank import Outcome, Purge
from kvtide.sim.clock import Link
from kvtide.sim.disk import CLIENT, SimDisk
from kvtide.sim.world import World

if TYPE_CHECKING:
    from kvtide.sim.cluster import ClusterConfig


class Connection:
    """The two streams between a client and a host tier. Both are cut when either end dies."""

    def __init__(self, node: "SimNode", client: int, deliver: Callable[[Any], None]) -> None:
        self.deliver = deliver
        self.to_host, self.from_host = (Link(node.world.clock, node.world.message_s) for _ in range(2))
        self._node = node
        self._client = client

    def send(self, messages: list[Any]) -> None:
        self.to_host.send(partial(self._node.receive, self._client, messages))

    def cut(self) -> None:
        self.to_host.open = self.from_host.open = False

    def hang_up(self) -> None:
        """Tell the host tier that the client's process has exited."""
        self.cut()
        self._node.disconnect(self._client)


class SimNode:
    """Its owner calls `start` and then `connect_coordinator`, and does so again to simulate a crash."""

    def __init__(self, name: str, config: "ClusterConfig", world: World, ranks: int) -> None:
        self.name = name
        self.world = world
        self.key_state = NO_KEY_STATE
        self.on_change: Callable[[HostTier], None] = lambda host: None
        self.disk = SimDisk(world, config.disk_bytes, self._flush) if config.disk_bytes else None
        self._config = config
        self._ranks = ranks
        self._outcomes = self.disk.outcomes if self.disk else []
        self._connections: dict[int, Connection] = {}
        self._up, self._down = (Link(world.clock, world.message_s) for _ in range(2))

    @property
    def holder(self) -> str:
        """The name under which the coordinator records that this node has its key state."""
        return f"disk of {self.name}" if self.disk else str(self.host.incarnation)

    def start(self, incarnation: int) -> None:
        """Start an empty host tier in place of any earlier one, whose clients must connect again."""
        page_bytes = self._config.rank.layout.page_bytes
        packing = self.world.packing(page_bytes)
        geometry = packing.geometry(page_bytes, self._config.host_bytes)
        self.host = HostTier(incarnation, geometry, page_bytes, self._ranks, packing)
        self.arena = self.world.arena(geometry.size_bytes)
        self._committing = False
        for connection in self._connections.values():
            connection.cut()
        self._connections = {}
        if self.disk:
            self.disk.attach(self.host, self.arena)
        else:
            self.key_state = NO_KEY_STATE

    def connect_coordinator(self, deliver: Callable[[HostReport], None]) -> None:
        """Report everything that the node has to a coordinator, in place of any earlier one."""
        self._up.open = self._down.open = False
        self._up, self._down = (Link(self.world.clock, self.world.message_s) for _ in range(2))
        self._to_coordinator = deliver
        self.host.pool.report_all_keys()
        if self.disk:
            self.disk.changes = [Change(True, list(self.disk.pages))]
        self._flush()

    def send(self, message: ToNode) -> None:
        """Send a message from the coordinator to this node."""
        self._down.send(partial(self._from_coordinator, message))

    def connect(self, client: int, deliver: Callable[[Any], None]) -> Connection:
        connection = self._connections[client] = Connection(self, client, deliver)
        self.host.join(client)
        self._flush()
        return connection

    def disconnect(self, client: int) -> None:
        del self._connections[client]
        self.host.leave(client)
        self._flush()

    def receive(self, client: int, messages: list[Any]) -> None:
        for message in messages:
            self.host.handle(client, message)
            if self.disk and isinstance(message, Purge):
                self.disk.purge(message)
            elif self.host.for_disk:
                self._flush()
        self._flush()

    def _from_coordinator(self, message: ToNode) -> None:
        if isinstance(message, KeyState):
            self.key_state = message
        elif self.disk and isinstance(message, Stage):
            self.disk.stage(message)
        else:
            self._outcomes.append(Outcome(message.handle, recorded=True))
        self._flush()

    def _flush(self) -> None:
        host = self.host
        self.world.apply_to_arena(self.arena, host.pool.take_effects())
        for client, message in host.outbox:
            if connection := self._connections.get(client):
                connection.from_host.send(partial(connection.deliver, message))
            elif self.disk and client == CLIENT and isinstance(message, Slots):
                self.disk.answered(message)
        host.outbox.clear()
        self.on_change(host)
        report = host.report()._replace(outcomes=self._outcomes.copy())
        self._outcomes.clear()
        if disk := self.disk:
            disk.store()
            report = report._replace(state=report.state._replace(disk=disk.usage()), disk_changes=disk.changes)
            disk.changes = []
        self._up.send(partial(self._to_coordinator, report))
        if not self._committing and (slabs := host.wanted_slabs()) > host.pool.slabs.count:
            self._committing = True
            size_bytes = (slabs - host.pool.slabs.count) * host.geometry.slab_bytes
            delay_s = size_bytes / self.world.cost.commit_bytes_per_s
            self.world.clock.after(delay_s, partial(self._committed, host, slabs))

    def _committed(self, host: HostTier, slabs: int) -> None:
        if host is self.host:
            self._committing = False
            host.committed(slabs)
            self._flush()
