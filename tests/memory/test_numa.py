import os
import threading

import pytest

from kvtide.memory import arena, numa

ALLOWED = os.sched_getaffinity(0)


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """One beside this process's first CPU, and one beside none that it may use."""
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    for name, mask in (("here", 1 << min(ALLOWED)), ("elsewhere", 2 << max(ALLOWED))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "local_cpus").write_text(f"00000000,{mask:08x}\n")


def test_a_thread_started_near_a_gpu_stays_there_and_its_starter_returns(two_gpus):
    seen = []
    with numa.near("here"):
        (thread := threading.Thread(target=lambda: seen.append(os.sched_getaffinity(0)))).start()
    thread.join()
    assert seen == [{min(ALLOWED)}]
    assert os.sched_getaffinity(0) == ALLOWED


def test_slabs_take_turns_among_the_gpus_and_one_out_of_reach_changes_nothing(two_gpus, monkeypatch):
    seen, slabs = [], arena.Arena.create(4096, 4)
    monkeypatch.setattr(arena, "gpu_addresses", lambda: ["here", "elsewhere", "unknown"])
    monkeypatch.setattr(arena, "_madvise", lambda *_: seen.append(os.sched_getaffinity(0)) or 0)
    for slab in range(4):
        slabs.commit(slab)
    slabs.close()
    assert seen == [{min(ALLOWED)}, ALLOWED, ALLOWED, {min(ALLOWED)}]
