"""A service on two Ray nodes with a disk each, load that checks its own answers, and the ways to break it."""

import os
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np

from kvtide_service import NotFound, Unavailable
from serving import Supervised, answer, prompt, until
from two_nodes import two_nodes

POOL_TOKENS = 2048
LONG = 700  # tokens of an answer
PATIENCE_S = 120  # beyond which a request counts as hung


class Fleet:
    """Each way to break it returns when it is whole again."""

    def __init__(self, cluster, service, disks):
        self.cluster, self.service, self.kv, self._disks = cluster, service, service.client, Path(disks)
        self.moves = 0  # of sequences, in its drains

    def disk_bytes(self):
        """The most that a node's folder takes. Call it when nothing is being written."""
        return max(sum(file.stat().st_blocks * 512 for file in node.rglob("*")) for node in self._disks.iterdir())

    def whole(self, ranks=2, unlike=()):
        """The status, once each node has a rank and a host tier, and none of these processes is among them."""

        def ready():
            with suppress(Unavailable):
                status = self.kv.status()
                pids = {part.pid for part in (*status.ranks, *status.nodes)}
                tiers = {node.node for node in status.nodes if node.host.total}
                granted = [rank for rank in status.ranks if rank.grant_bytes and rank.node in tiers]
                complete = len(granted) == len(status.ranks) == len(status.nodes) == ranks
                return status.ready and complete and pids.isdisjoint(unlike) and status

        return until(ready, PATIENCE_S)

    def idle(self):
        self.whole()
        return self.service.served.wait_idle()

    def kill_rank(self, at=0, number=signal.SIGKILL):
        self._signal(self.whole().ranks[at].pid, number)

    def kill_host_tier(self, at=0, number=signal.SIGKILL):
        self._signal(self.whole().nodes[at].pid, number)

    def freeze_rank(self, at=0):
        self.kill_rank(at, signal.SIGSTOP)

    def freeze_host_tier(self, at=0):
        self.kill_host_tier(at, signal.SIGSTOP)

    def kill_coordinator(self, at=0):
        self.service.served.process.kill()
        self.service.served.process.wait()
        self.service.stop()
        self.service.start()
        self.whole()

    def kill_node(self, at=0):
        """The node that takes its place has its disk."""
        lost = self.cluster.nodes[1]
        status = self.whole()
        self.cluster.kill_node(lost)
        self.cluster.add_node(env_vars={"NODE": "worker"})
        self.whole(unlike={part.pid for part in (*status.ranks, *status.nodes) if part.node == lost})

    def drain_node(self, at=0):
        """It is called back once it is empty."""
        node = self.whole().nodes[at].node
        with self._long_streams():
            self.kv.drain(node)
            until(lambda: node in self.kv.status().drained_nodes, PATIENCE_S)
        self.kv.drain(node, undo=True)
        self.whole()

    def terminate_node(self, at=0):
        """As a cloud does with a spot node."""
        self.whole()
        with self._long_streams():
            self.cluster.terminate_node(self.cluster.nodes[1])
        self.cluster.add_node(env_vars={"NODE": "worker"})
        self.whole()

    @contextmanager
    def _long_streams(self):
        """Keep some sequences suspended meanwhile, since the load's own end before they would be moved."""
        prompts = {f"long {seed}": prompt([self.moves, seed], 100) for seed in range(4)}
        streams = {name: self.kv.stream(tokens, LONG, request_id=name) for name, tokens in prompts.items()}
        before = self.service.served.metric("moves_total")
        for name, stream in streams.items():
            next(stream)
            with suppress(NotFound):
                self.kv.suspend(name)
        yield
        self.moves += int(self.service.served.metric("moves_total") - before)
        for name, stream in streams.items():
            with suppress(NotFound):
                self.kv.resume(name)
            assert list(stream)[-1].result.tokens == answer(prompts[name], LONG)

    def lose_store(self, at=0):
        """For so long that the service leaves the store's epochs."""
        folder = self._store_folder()
        away = folder.rename(folder.with_suffix(".away"))
        until(lambda: not self.whole().store.shares_epochs, PATIENCE_S)
        away.rename(folder)
        until(lambda: (status := self.whole()).store.shares_epochs and not status.faults, PATIENCE_S)

    def damage_store(self, at=0):
        """Cut the end off every third object of pages."""
        for path in sorted(self._store_folder().glob("kvtide/pages/*/*"))[at::3]:
            with suppress(FileNotFoundError):
                os.truncate(path, path.stat().st_size * 9 // 10)

    def _store_folder(self):
        return Path(self.whole().store.url.removeprefix("file://"))

    def _signal(self, pid, number):
        os.kill(pid, number)
        self.whole(unlike={pid})


@contextmanager
def fleet(*flags, folder=None):
    with (
        tempfile.TemporaryDirectory(dir=folder) as disks,
        two_nodes({"env_vars": {"NODE": "head"}}, {"env_vars": {"NODE": "worker"}}) as cluster,
    ):
        sizes = (
            "--device-tokens",
            POOL_TOKENS,
            "--max-seq-len",
            POOL_TOKENS,
            "--block-size",
            16,
            "--host-size",
            "1MiB",
            "--disk-size",
            "2MiB",
        )
        places = (
            "--metrics-listen",
            "127.0.0.1:0",
            "--ray-address",
            cluster.address,
            "--nodes",
            2,
            "--disk-path",
            f"{disks}/$NODE",
        )
        with Supervised(*sizes, *places, *flags, env=cluster.env) as service:
            yield Fleet(cluster, service, disks)


class Load:
    """Clients that return to a few hundred documents, and hang up on some of their answers."""

    def __init__(self, kv, clients=6, documents=300, pause_s=0.0):
        self.counts, self.longest_gap_s = Counter(), 0.0
        self._kv, self._clients, self._documents, self._pause_s = kv, clients, documents, pause_s
        self._stop = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(self._clients)
        self._runs = [self._threads.submit(self._run, seed) for seed in range(self._clients)]
        self.progress()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._threads.shutdown()
        self.check()

    def check(self):
        for run in self._runs:
            if run.done():
                run.result()

    def progress(self):
        target = self.counts["finished"] + self._clients
        until(lambda: self.check() or self.counts["finished"] >= target, PATIENCE_S)

    def _run(self, seed):
        random = np.random.default_rng(seed)
        for turn in count():
            if self._stop.wait(self._pause_s):
                return
            tokens = [*prompt(random.integers(self._documents), 600)[: random.integers(100, 600)], turn % 1000]
            self._ask(tokens, int(random.integers(1, 300)), random.integers(300) if random.random() < 0.15 else None)

    def _ask(self, tokens, new_tokens, hang_up_at):
        got, last_s = [], None
        try:
            for event in self._kv.stream(tokens, new_tokens, timeout=PATIENCE_S):
                got += event.tokens
                self.longest_gap_s = max(self.longest_gap_s, time.monotonic() - (last_s or time.monotonic()))
                last_s = time.monotonic()
                if event.result:
                    self.counts.update(finished=1, tokens=len(got), **event.result.cached._asdict())
                    assert len(got) == new_tokens
                elif hang_up_at is not None and len(got) > hang_up_at:
                    self.counts["cancelled"] += 1
                    break
        except Unavailable:
            assert not got, "a request that had begun was lost"
            self.counts["turned_away"] += 1
            time.sleep(0.2)
        assert got == answer(tokens, new_tokens)[: len(got)]
