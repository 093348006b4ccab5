"""The parts of the service that do not work now, for Status and the metrics."""

import time

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.runtime import Runtime

PARTS = ("node", "rank", "host_tier", "disk", "events", "engine")


def faults_of(runtime: Runtime) -> list[pb.Fault]:
    """Return what has been noted in `runtime.faults`, and what the reports of the ranks and the host tiers show."""
    causes = dict(runtime.faults)
    ranks = runtime.core.cluster.ranks
    for index in ranks.keys() - set(runtime.watchdog.ranks_up(time.monotonic())):
        causes.setdefault(("rank", str(index)), ranks[index].state.unavailable or "it has work, and makes no progress")
    for hello, cause in runtime.core.registry.refused.values():
        causes["engine", str(hello.pid)] = f"it is not taken as a rank: {cause}"
    for name, node in runtime.core.cluster.nodes.items():
        if node.state.disk_failure:
            causes["disk", name] = node.state.disk_failure
    return [pb.Fault(part=part, name=name, cause=cause) for (part, name), cause in sorted(causes.items())]
