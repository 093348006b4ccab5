"""Kill things at random under load, and check every token, every byte count and the memory. `make soak` runs it."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections import defaultdict

import numpy as np
import psutil

from fleet import PATIENCE_S, Load, fleet
from serving import until

FAULTS = "kill_rank", "kill_host_tier", "kill_coordinator", "kill_node", "freeze_rank", "freeze_host_tier"
FAULTS += "drain_node", "terminate_node", "lose_store", "damage_store"
FLAGS = "--hung-s", 10, "--store-ttl-s", 120, "--store-sync-s", 8
GROWTH_BYTES = 24 << 20  # beyond the first reading of its kind, for any process at any time
# And for what fills up to a limit of its own: the records of ended requests, and the catalog of the store's pages.
FILLING_BYTES = {"coordinator": 24 << 20, "rank": 0, "host tier": 12 << 20}


def memory(broken):
    """The most that a process of each kind has to itself."""
    status = broken.whole()
    pids = {
        "coordinator": [broken.service.served.process.pid],
        "rank": [rank.pid for rank in status.ranks],
        "host tier": [node.pid for node in status.nodes],
    }
    infos = {kind: [psutil.Process(pid).memory_info() for pid in some] for kind, some in pids.items()}
    return {kind: max(info.rss - info.shared for info in some) for kind, some in infos.items()}


def soak(broken, seconds, calm_s, seed=0, faults=FAULTS, pause_s=0.0):
    """In the last third only one rank dies, so that the other processes live long enough to show a leak.

    Returns the load, the seconds that each fault took to heal and held up a stream for, and the memory readings.
    """
    random, end_s, times, readings = np.random.default_rng(seed), time.monotonic() + seconds, defaultdict(list), []
    with Load(broken.kv, pause_s=pause_s) as load:
        while (left_s := end_s - time.monotonic()) > 0:
            time.sleep(calm_s * (0.5 + random.random()))
            readings.append(memory(broken))
            fault = str(random.choice(faults if left_s > seconds / 3 else faults[:1]))
            load.longest_gap_s, began_s = 0, time.monotonic()
            getattr(broken, fault)(int(random.integers(2)) * (left_s > seconds / 3))
            healed_s = time.monotonic() - began_s
            load.progress()
            times[fault].append((healed_s, load.longest_gap_s))
        until(lambda: load.check() or all(load.counts[what] for what in ("cancelled", "device", "host")), PATIENCE_S)
    quota_bytes = broken.idle().nodes[0].disk.total
    assert quota_bytes / 4 < broken.disk_bytes() <= quota_bytes
    for kind, first in readings[0].items():
        assert max(reading[kind] for reading in readings) < first + GROWTH_BYTES + FILLING_BYTES[kind], (kind, readings)
    return load, times, readings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--calm", type=float, default=10, help="seconds between faults, on average")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=0, help="seconds between a client's requests")
    parser.add_argument("--folder", help="for the disks; on a file system of under 4 MiB their writes fail too")
    arguments, logs = parser.parse_args(), io.StringIO()
    try:
        with (
            contextlib.redirect_stdout(logs),
            tempfile.TemporaryDirectory() as store,
            fleet(*FLAGS, "--store", f"file://{store}", folder=arguments.folder) as broken,
        ):
            pace = 60 * arguments.minutes, arguments.calm
            load, times, readings = soak(broken, *pace, arguments.seed, pause_s=arguments.pause)
            assert load.counts["store"], "nothing has been hit in the store"
            counters = [dict(node.counters) for node in broken.kv.status().nodes]
    except BaseException:
        print(logs.getvalue())
        raise
    print(dict(load.counts), *counters, f"sequences moved in drains: {broken.moves}", sep="\n")
    print("| fault | times | median s until whole | most | median s that a stream stood still | most |")
    for fault, pairs in sorted(times.items()):
        cells = (f"{pick(column):.1f}" for column in zip(*pairs, strict=True) for pick in (statistics.median, max))
        print("|", " | ".join([fault, str(len(pairs)), *cells]), "|")
    for kind in readings[0]:
        sizes = [reading[kind] >> 20 for reading in readings]
        print(f"{kind}: {sizes[0]} MiB at first, {max(sizes)} at most, {sizes[-1]} at last")


if __name__ == "__main__":
    main()
