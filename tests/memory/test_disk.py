import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from kvtide.core.coordinator.prefix_directory import PrefixDirectory
from kvtide.core.host.interfaces import Page
from kvtide.core.pages.labels import SALT
from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.core.protocol.rank import Purge
from kvtide.errors import InputError
from kvtide.memory import folder
from kvtide.memory.disk import Disk
from kvtide.memory.segments import ROW_BYTES

QUOTA = 1 << 20
FORMAT_1 = Path(__file__).parent / "disk_format_1"


def page(seed, size=5000, label=0):
    random = np.random.default_rng(seed)
    return Page(random.bytes(32 + seed % 2), label, memoryview(random.bytes(size)))


def read(disk, pages):
    """For each page its bytes, or None for a miss."""
    stored = list(filter(None, map(disk.find, dict.fromkeys(one.key for one in pages))))
    slots = [memoryview(bytearray(one.size)) for one in stored]
    found = {one.key: slot for one, slot, intact in zip(stored, slots, disk.read(stored, slots), strict=True) if intact}
    return [found.get(one.key) for one in pages]


def hits(disk, pages):
    found = read(disk, pages)
    assert all(data is None or data == one.data for data, one in zip(found, pages, strict=True))
    return [data is not None for data in found]


def reopened(disk, quota=QUOTA):
    disk.folder.close()
    return Disk(disk.folder.path.parent, quota)


def taken(path):
    files = [path, *path.rglob("*")]
    return max(sum(file.stat().st_blocks * 512 for file in files), sum(file.stat().st_size for file in files))


@pytest.mark.parametrize("sizes", [(1, 2000), (3000, 9000), (100_000, 200_000)])
def test_ten_times_the_quota_never_exceeds_it_and_the_newest_pages_stay(tmp_path, sizes, monkeypatch):
    def checked(*arguments):
        count = write(*arguments)
        assert taken(tmp_path) <= QUOTA
        return count

    disk, random, mirror, write = Disk(tmp_path, QUOTA), np.random.default_rng(0), set(), os.pwritev
    monkeypatch.setattr(os, "pwritev", checked)
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    room = 0
    while room < 10 * QUOTA:
        seeds = random.integers(1 << 30, size=random.integers(1, 3 + 30_000 // sizes[1]))
        disk.write(pages := [page(int(seed), int(random.integers(*sizes))) for seed in seeds])
        room += 4096 + sum(len(one.data) + ROW_BYTES for one in pages)
        assert all(hits(disk, pages))
        for stored, keys in disk.take_changes():
            (mirror.update if stored else mirror.difference_update)(keys)
    assert disk.usage().cached > QUOTA // 2
    assert mirror == set(reopened(disk).take_changes(everything=True)[0].keys)


def test_a_lower_quota_holds_from_the_start(tmp_path):
    disk, pages = Disk(tmp_path, 4 * QUOTA), [page(seed) for seed in range(600)]
    disk.write(pages)
    found = hits(reopened(disk), pages)
    assert taken(tmp_path) <= QUOTA and found == sorted(found) and 100 < sum(found) < 210


def test_a_page_in_the_older_half_asks_to_be_written_again(tmp_path):
    disk, pages = Disk(tmp_path, QUOTA), [page(seed) for seed in range(150)]
    disk.write(pages)
    assert all(hits(disk, pages)) and pages[0].key not in disk and pages[-1].key in disk
    disk.write([pages[0], *map(page, range(150, 250))])
    assert hits(disk, pages[:2]) == [True, False]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def fifo(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "altered page": (lambda pages, keys: flip(pages[0], 5001), [1]),
    "altered key": (lambda pages, keys: flip(keys[0], ROW_BYTES + 3), [1]),
    "altered size": (lambda pages, keys: flip(keys[0], 2 * ROW_BYTES + 60), [2]),
    "torn pages": (lambda pages, keys: os.truncate(pages[1], 9000), [4, 5]),
    "torn row": (lambda pages, keys: os.truncate(keys[1], 3 * ROW_BYTES - 1), [5]),
    "zeroed": (lambda pages, keys: pages[0].write_bytes(bytes(pages[0].stat().st_size)), [0, 1, 2]),
    "swapped pages": (lambda pages, keys: swap(*pages), range(6)),
    "swapped rows": (lambda pages, keys: swap(*keys), range(6)),
    "foreign": (lambda pages, keys: keys[1].write_bytes(np.random.default_rng(0).bytes(3 * ROW_BYTES)), [3, 4, 5]),
    "not a file": (lambda pages, keys: fifo(pages[1]), [3, 4, 5]),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_page_is_a_counted_miss_and_the_rest_are_hits(tmp_path, name):
    (damage, lost), pages = DAMAGE[name], [page(seed) for seed in range(6)]
    disk = Disk(tmp_path, QUOTA)
    disk.write(pages[:3])
    (disk := reopened(disk)).write(pages[3:])
    damage(*(sorted(disk.folder.path.glob(pattern)) for pattern in ("*.pages", "*.keys")))
    disk = reopened(disk)
    assert hits(disk, pages) == [at not in lost for at in range(6)]
    assert disk.counters["disk_bad_pages"] == len(lost)
    disk.write([pages[at] for at in lost])
    assert all(hits(reopened(disk), pages))


def test_a_file_system_that_is_full_costs_the_oldest_pages(tmp_path, monkeypatch):
    def tight(fd, buffers, offset):
        if taken(tmp_path) + sum(map(len, buffers)) > QUOTA // 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, buffers, offset)

    disk, write, failures, pages = Disk(tmp_path, QUOTA), os.pwritev, 0, [page(seed) for seed in range(200)]
    monkeypatch.setattr(os, "pwritev", tight)
    for one in pages:
        try:
            disk.write([one])
        except OSError:
            failures += 1
    assert 0 < failures < 50 and sum(hits(reopened(disk), pages[-20:])) >= 15


def test_pages_that_were_let_go_before_their_checksums_are_not_written(tmp_path):
    (disk := Disk(tmp_path, QUOTA)).write([page(0)], lambda: False)
    assert hits(disk, [page(0)]) == [False]


def test_a_purge_outlasts_a_restart_and_deletes_what_it_leaves_empty(tmp_path):
    disk, pages = Disk(tmp_path, QUOTA), [page(seed, label=seed % 2) for seed in range(40)]
    disk.write(pages)
    disk.write(pages[:2])  # which leaves them an older row too
    assert disk.purge(Purge(0, SALT, 1)) == 20 * 5000
    disk.write([late := page(99)])
    disk = reopened(disk)
    assert hits(disk, [*pages, late]) == [True, False] * 20 + [True]
    disk.purge(Purge(0, 0, 0))
    assert not list(disk.folder.path.glob("*.pages"))


def test_the_memo_and_the_folders_name_come_back_unless_they_are_damaged(tmp_path):
    disk = Disk(tmp_path, QUOTA)
    disk.save_key_state(KeyState(7, ("a",), ("ann",), np.array([0, 0, 5])))
    name, disk = disk.folder.name, reopened(disk)
    assert (disk.folder.name, disk.folder.key_state[:3], disk.folder.key_state.epochs.tolist()) == (
        name,
        (7, ("a",), ("ann",)),
        [0, 0, 5],
    )
    flip(disk.folder.path / "memo", -1)
    assert reopened(disk).folder.key_state is NO_KEY_STATE


def test_only_the_owner_can_read_it_whatever_the_umask_and_other_files_are_left_alone(tmp_path):
    (theirs := tmp_path / "0000000001.pages").write_text("not ours")
    umask = os.umask(0)
    try:
        disk = Disk(tmp_path, QUOTA)
        disk.write([page(0)])
        disk.save_key_state(NO_KEY_STATE)
    finally:
        os.umask(umask)
    ours = [disk.folder.path, *disk.folder.path.iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o700, 0o600}
    disk.purge(Purge(0, 0, 0))
    assert theirs.read_text() == "not ours"


def test_a_folder_that_is_in_use_newer_a_link_or_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_S", 0.1)
    Disk(tmp_path / "used", QUOTA)
    (tmp_path / "newer" / "kvtide-2").mkdir(parents=True)
    (tmp_path / "link").mkdir()
    (tmp_path / "link" / "kvtide-1").symlink_to(tmp_path)
    (tmp_path / "file").touch()
    for name, cause in {"used": "another kvtide", "newer": "newer", "link": "not a folder", "file": "exists"}.items():
        with pytest.raises(InputError, match=cause):
            Disk(tmp_path / name, QUOTA)


def test_a_folder_in_format_1_opens_whole(tmp_path):
    (tmp_path / "kvtide-1").mkdir()
    for file in FORMAT_1.iterdir():
        (tmp_path / "kvtide-1" / file.name).write_bytes(file.read_bytes())
    disk, pages = Disk(tmp_path, QUOTA), [Page(bytes([n]) * (31 + n), n, memoryview(bytes([n]) * 100)) for n in (1, 2)]
    assert hits(disk, pages) == [True, True] and [disk.find(one.key).label for one in pages] == [1, 2]
    assert disk.folder.key_state[:3] == (
        7,
        (disk.folder.name,),
        ("ann",),
    ) and disk.folder.key_state.epochs.tolist() == [0, 0, 5]


@pytest.mark.parametrize("deleted", [".", "kvtide-1", "kvtide-1/*", "*/*.pages", "*/*.keys", "*/memo", "*/lock"])
def test_after_a_deletion_it_has_only_what_is_left_and_its_memo_and_goes_on(tmp_path, deleted):
    disk, old, new = Disk(tmp_path, QUOTA), [page(seed) for seed in range(30)], [page(seed) for seed in range(30, 60)]
    disk.save_key_state(KeyState(7, ("holder",), ("ann",)))
    disk.write(old)
    for path in [tmp_path] if deleted == "." else list(tmp_path.glob(deleted)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    disk.write(new)
    disk.repair()
    expected = [deleted in ("*/memo", "*/lock")] * 30 + [True] * 30
    listed = PrefixDirectory()
    listed.apply(listed.add_tier(), disk.take_changes())
    assert [bool(listed.tiers_of(one.key)) for one in old + new] == hits(disk, old + new) == expected
    again = reopened(disk)
    assert hits(again, old + new) == expected and again.usage() == disk.usage()
    assert (again.folder.name, again.folder.key_state.version) == (disk.folder.name, 7)


@pytest.mark.parametrize("trouble", ["another kvtide", "no longer mounted", "read-only"])
def test_a_folder_that_cannot_be_used_is_left_alone_and_gets_the_latest_memo_once_it_can(
    tmp_path, trouble, monkeypatch
):
    disk = Disk(tmp_path, QUOTA)
    with monkeypatch.context() as patch:
        if trouble == "read-only":
            patch.setattr(os, "access", lambda *arguments: False)
        else:
            shutil.rmtree(disk.folder.path)
            patch.setattr(os.path, "ismount", lambda path: trouble != "no longer mounted")
        other = folder.Folder(tmp_path) if trouble == "another kvtide" else None
        for attempt in lambda: disk.save_key_state(KeyState(7)), lambda: disk.write([page(0)]):
            with pytest.raises(OSError, match=trouble):
                attempt()
        assert trouble in disk.open_failure
        assert {path.name for path in tmp_path.rglob("*")} <= {"kvtide-1", "lock"}
    if other:
        other.close()
    disk.repair()
    assert not disk.open_failure and reopened(disk).folder.key_state.version == 7


def test_a_folder_that_is_opened_later_still_has_its_pages(tmp_path):
    first, pages = Disk(tmp_path, QUOTA), [page(seed) for seed in range(30)]
    first.write(pages)
    second = Disk(tmp_path, QUOTA, later=True)
    with pytest.raises(OSError, match="another kvtide"):
        second.repair()
    first.folder.close()
    second.repair()
    assert all(hits(second, pages))
