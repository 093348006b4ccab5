"""The parts of the service that do not work now, for Status and the metrics."""

import time

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.runtime import Runtime

PARTS = ("node", "rank", "host_tier", "disk", "events")


def faults_of(runtime: Runtime) -> list[pb.Fault]:
    """Return what has been noted in `hub.faults`, and what the reports of the ranks and the host tiers show."""
    causes = dict(runtime.faults)
    for index in runtime.core.ranks.keys() - set(runtime.watchdog.ranks_up(time.monotonic())):
        causes.setdefault(("rank", str(index)), "it has work, and makes no progress")
    for name, node in runtime.core.nodes.items():
        if node.state.disk_failure:
            causes["disk", name] = node.state.disk_failure
    return [pb.Fault(part=part, name=name, cause=cause) for (part, name), cause in sorted(causes.items())]
