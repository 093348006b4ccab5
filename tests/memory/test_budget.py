import psutil
import pytest

from kvtide.errors import InputError
from kvtide.memory.budget import GIB, MIB, NodeMemory, read_memory, resolve_budget, room_to_grow
from kvtide.memory.cgroup import Limit

V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"


def v1_mounts(top="/"):
    return (
        f"37 36 0:33 {top} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
        f"40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    )


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def node(root, cgroup="0::/", mounts=V2_MOUNT):
    meminfo = f"MemTotal: {512 << 20} kB\nMemFree: 1024 kB\nMemAvailable: {400 << 20} kB\nHugePages_Total: 0"
    write(root / "proc", {"meminfo": meminfo, "self/cgroup": cgroup, "self/mountinfo": mounts})


def v2(root, path, limit="max", high="max", used=GIB, cache=0, shmem=0):
    stat = f"file {cache + shmem}\nshmem {shmem}\nactive_file {cache // 4}\ninactive_file {cache - cache // 4}"
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}
    write(root / "sys/fs/cgroup" / path, files)


def v1(root, path, limit=V1_UNLIMITED, inherited=V1_UNLIMITED, used=GIB, cache=0, shmem=0):
    stat = (
        f"inactive_file 0\ntotal_cache {cache + shmem}\ntotal_shmem {shmem}\ntotal_active_file {cache // 4}\n"
        f"total_inactive_file {cache - cache // 4}\nhierarchical_memory_limit {min(limit, inherited)}"
    )
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    write(root / "sys/fs/cgroup/memory" / path, files)


@pytest.fixture(params=["v1", "v2"])
def cgroup(request, tmp_path):
    """Puts the process in /pod/app, and returns a function that describes one cgroup."""
    if request.param == "v1":
        node(tmp_path, "4:memory:/pod/app\n1:cpu:/\n0::/", v1_mounts())
    else:
        node(tmp_path, "0::/pod/app")
    return lambda path, **settings: {"v1": v1, "v2": v2}[request.param](tmp_path, path, **settings)


def budget(memory, ranks=4, host_size_bytes=None, **settings):
    resolved = resolve_budget(memory, ranks=ranks, host_size_bytes=host_size_bytes, **settings)
    assert resolved.bytes == resolved.terms[resolved.bound_by] == min(resolved.terms.values()) >= 0
    return resolved


def test_an_unlimited_node_gives_half_of_what_ray_and_the_ranks_leave(tmp_path, cgroup):
    cgroup("pod/app")
    resolved = budget(read_memory(tmp_path))
    assert (resolved.bytes, resolved.bound_by) == ((400 - 4.5) / 2 * GIB, "available_share")
    assert resolved.explain() == (
        "host budget 197.75 GiB, bound by available_share "
        "(the least of: available_share 197.75 GiB, ray_threshold 369.90 GiB)"
    )


def test_the_budget_is_the_nodes_so_each_further_rank_only_lowers_it():
    memory = NodeMemory(512 * GIB, 400 * GIB)
    sizes = [budget(memory, ranks, rank_reserve_bytes=2 * GIB).bytes for ranks in (1, 2, 8)]
    assert sizes == [sizes[0], sizes[0] - GIB, sizes[0] - 7 * GIB]


@pytest.mark.parametrize("size", [0, MIB, 300 * GIB])
def test_a_host_size_replaces_the_share(size):
    resolved = budget(NodeMemory(512 * GIB, 400 * GIB), host_size_bytes=size)
    assert (resolved.bytes, resolved.bound_by) == (size, "host_size")


def test_a_host_size_stops_short_of_rays_kill_threshold():
    resolved = budget(NodeMemory(100 * GIB, 60 * GIB), host_size_bytes=58 * GIB)
    assert (resolved.bytes, resolved.bound_by) == ((95 - 40 - 4.5) * GIB, "ray_threshold")


def test_a_cgroup_limit_binds_even_a_host_size(tmp_path, cgroup):
    cgroup("pod/app", limit=20 * GIB)
    resolved = budget(read_memory(tmp_path), host_size_bytes=40 * GIB)
    assert (resolved.bytes, resolved.bound_by) == ((19 - 1 - 4.5) * GIB, "cgroup")


def test_a_parent_with_less_headroom_binds_though_its_limit_is_higher(tmp_path, cgroup):
    cgroup("pod/app", limit=40 * GIB)
    cgroup("pod", limit=100 * GIB, used=85 * GIB)
    assert budget(read_memory(tmp_path)).bytes == (95 - 85 - 4.5) * GIB


def test_page_cache_is_headroom_and_shared_memory_is_not(tmp_path, cgroup):
    cgroup("pod/app", limit=20 * GIB, used=19 * GIB, cache=12 * GIB, shmem=6 * GIB)
    assert read_memory(tmp_path).cgroups == (Limit(20 * GIB, 7 * GIB),)


def test_memory_high_counts_as_a_limit(tmp_path):
    node(tmp_path, "0::/app")
    v2(tmp_path, "app", limit=40 * GIB, high=20 * GIB)
    assert read_memory(tmp_path).cgroups == (Limit(20 * GIB, GIB),)


@pytest.mark.parametrize("path", ["/", "/no-controller", "/../elsewhere"])
def test_a_cgroup_namespace_shows_its_limit_at_the_mount_point(tmp_path, path):
    node(tmp_path, f"0::{path}")
    v2(tmp_path, "", limit=8 * GIB)
    assert read_memory(tmp_path).cgroups == (Limit(8 * GIB, GIB),)


def test_a_container_that_mounts_only_its_subtree_is_found(tmp_path):
    node(tmp_path, r"4:memory:/a\x2db.slice/c/app", v1_mounts(top=r"/a\134x2db.slice/c"))
    v1(tmp_path, "app", limit=8 * GIB)
    assert read_memory(tmp_path).cgroups == (Limit(8 * GIB, GIB),)


def test_the_limit_of_a_v1_parent_counts_when_the_parent_is_hidden(tmp_path):
    node(tmp_path, "4:memory:/pod/app", v1_mounts(top="/pod/app"))
    v1(tmp_path, "", inherited=8 * GIB)
    assert read_memory(tmp_path).cgroups == (Limit(8 * GIB, GIB),)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize(
    "memory", [NodeMemory(4 * GIB, 2 * GIB), NodeMemory(512 * GIB, 400 * GIB, (Limit(4 * GIB, 300 * MIB),))]
)
def test_a_small_machine_still_gets_a_small_tier(memory, ranks):
    assert 128 * MIB <= budget(memory, ranks).bytes <= room_to_grow(memory) - GIB


@pytest.mark.parametrize(
    "memory", [NodeMemory(100 * GIB, 4 * GIB), NodeMemory(100 * GIB, 90 * GIB, (Limit(4 * GIB, 5 * GIB),))]
)
def test_a_full_machine_has_no_budget_and_no_room(memory):
    assert budget(memory).bytes == room_to_grow(memory) == 0


def test_growth_stops_short_of_the_limit_while_another_process_grows_too(tmp_path, cgroup):
    arena = others = 0
    cgroup("pod/app", limit=2 * GIB, used=0)
    while room_to_grow(read_memory(tmp_path)) >= 64 * MIB:
        arena, others = arena + 64 * MIB, others + 100 * MIB
        cgroup("pod/app", limit=2 * GIB, used=arena + others, shmem=arena)
    assert 0.8 * 2 * GIB < arena + others < 0.95 * 2 * GIB


def test_a_machine_without_proc_is_told_so(tmp_path):
    with pytest.raises(InputError, match="needs Linux"):
        read_memory(tmp_path)


def test_this_machine_is_read_as_psutil_reads_it():
    memory, reference = read_memory(), psutil.virtual_memory()
    assert memory.total_bytes == reference.total
    assert abs(memory.available_bytes - reference.available) < GIB
    assert 0 < budget(memory, ranks=1).bytes < memory.available_bytes
