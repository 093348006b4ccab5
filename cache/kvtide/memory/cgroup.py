"""The memory limits that cgroups put on this process."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Limit(NamedTuple):
    """A ceiling on memory, and the use under it that the kernel cannot reclaim."""

    limit_bytes: int
    used_bytes: int


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    # Keys of memory.stat. Shared memory, which the arena is made of, is in `file` and `cache` but not in these.
    reclaimable: tuple[str, ...]


_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
# Past memory.high nothing is killed, but pinned memory cannot be reclaimed, so the throttling would never end.
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def read_limits(root: Path, total_bytes: int) -> tuple[Limit, ...]:
    """Return the limits below `total_bytes` on this process's cgroup and on every parent that it can see."""
    limits = []
    for folder, files in _cgroups(root):
        stat = {key: int(value) for key, value in map(str.split, _read(folder / "memory.stat").splitlines())}
        ceilings = [int(text) for name in files.limits if (text := _read(folder / name).strip()).isdigit()]
        # v1 also reports the tightest limit among the parents, even those that a container does not show.
        ceiling = min([stat.get("hierarchical_memory_limit", total_bytes), *ceilings])
        if ceiling < total_bytes:
            used = int(_read(folder / files.usage) or 0) - sum(stat.get(key, 0) for key in files.reclaimable)
            limits.append(Limit(ceiling, max(used, 0)))
    return tuple(limits)


def _cgroups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """Return the folders of this process's memory cgroup and of its parents, up to the mount point."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # On a machine that mounts both versions, a controller that v1 lists is absent from v2.
    controller, filesystem, files = ("memory", "cgroup", _V1) if "memory" in paths else ("", "cgroup2", _V2)
    if controller not in paths:
        return
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        if not source.startswith(f"{filesystem} ") or (controller and controller not in re.split("[ ,]", source)):
            continue
        top, mount_point = map(_unescape, mount.split()[3:5])
        # A container mounts only its own subtree. If our path lies outside it, the top is all that we can read.
        inside = paths[controller].is_relative_to(top) and ".." not in paths[controller].parts
        below = paths[controller].relative_to(top) if inside else PurePosixPath()
        for cgroup in (below, *below.parents):
            yield root / mount_point.lstrip("/") / cgroup, files


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes, which systemd's unit names contain, in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    """Return a file's text, or none: the root cgroup has no limit files, nor has one whose memory controller is off."""
    try:
        return path.read_text(errors="surrogateescape")
    except (FileNotFoundError, PermissionError):
        return ""
