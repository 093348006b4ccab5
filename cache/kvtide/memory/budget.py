"""How many host bytes a node may pin, and why."""

from dataclasses import dataclass
from pathlib import Path

from kvtide.errors import InputError
from kvtide.memory.cgroup import Limit, read_limits

MIB = 1 << 20
GIB = 1 << 30

AVAILABLE_SHARE = 0.5
RAY_KILL_THRESHOLD = 0.95  # of the node's memory or, in a container, of the container's limit
RAY_RESERVE_BYTES = 512 * MIB  # Ray's daemons, the coordinator and the host tier's own process
RANK_RESERVE_BYTES = 1 * GIB  # a rank's Python, torch and CUDA context
SMALL_TIER_BYTES = 256 * MIB
GROWTH_MARGIN_BYTES = 128 * MIB  # what other processes may take between a check and the next


@dataclass(frozen=True)
class NodeMemory:
    """One reading of the node's memory, as this process may use it."""

    total_bytes: int
    available_bytes: int
    cgroups: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Budget:
    """The bytes that a node's host tier may use: the least of `terms`, which is `terms[bound_by]`."""

    bytes: int
    bound_by: str
    terms: dict[str, int]

    def explain(self) -> str:
        terms = ", ".join(f"{name} {_size(value)}" for name, value in self.terms.items())
        return f"host budget {_size(self.bytes)}, bound by {self.bound_by} (the least of: {terms})"


def read_memory(root: Path = Path("/")) -> NodeMemory:
    """Read the /proc and /sys under `root`."""
    path = root / "proc/meminfo"
    try:
        kib = {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. The host tier needs Linux, with /proc.") from error
    total_bytes = kib["MemTotal:"] * 1024
    return NodeMemory(total_bytes, kib["MemAvailable:"] * 1024, read_limits(root, total_bytes))


def resolve_budget(
    memory: NodeMemory, *, ranks: int, host_size_bytes: int | None, rank_reserve_bytes: int = RANK_RESERVE_BYTES
) -> Budget:
    """Return the budget of a node that will run `ranks` ranks. Use a reading from before any of them starts."""
    reserve_bytes = RAY_RESERVE_BYTES + ranks * rank_reserve_bytes

    def spare(room_bytes: int) -> int:
        # The reserve is an estimate, and on a small machine it can exceed all the room there is. Such a machine
        # still gets a small tier, which `room_to_grow` holds back if the estimate proves right.
        return max(room_bytes - reserve_bytes, min(room_bytes // 8, SMALL_TIER_BYTES))

    if host_size_bytes is None:
        terms = {"available_share": int(spare(memory.available_bytes) * AVAILABLE_SHARE)}
    else:
        terms = {"host_size": host_size_bytes}
    terms |= {name: spare(room_bytes) for name, room_bytes in _rooms(memory).items()}
    bound_by = min(terms, key=terms.__getitem__)
    return Budget(terms[bound_by], bound_by, terms)


def room_to_grow(memory: NodeMemory) -> int:
    """Return the bytes that may be committed now, short of an OOM kill and of Ray's threshold."""
    return max(min(_rooms(memory).values()) - GROWTH_MARGIN_BYTES, 0)


def _rooms(memory: NodeMemory) -> dict[str, int]:
    """Return the bytes left below each limit at which a process is killed: the cgroup's, and Ray's."""
    rooms = {"cgroup": min(map(_room, memory.cgroups))} if memory.cgroups else {}
    return rooms | {"ray_threshold": _room(Limit(memory.total_bytes, memory.total_bytes - memory.available_bytes))}


def _room(limit: Limit) -> int:
    return max(int(limit.limit_bytes * RAY_KILL_THRESHOLD) - limit.used_bytes, 0)


def _size(count: int) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
