"""Running the real `kvtide` command in tests."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from kvtide.engines.checking import expected_tokens
from kvtide_service import Client

KVTIDE = [sys.executable, "-m", "kvtide_service"]
VOCAB = 1000
TOKEN_BYTES = 64
SMALL_CONFIG = {
    "model_type": "llama",
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": VOCAB,
    "max_position_embeddings": 4096,
    "dtype": "float32",
}


def kvtide(*arguments, **options):
    return subprocess.run([*KVTIDE, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options)


def until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def prompt(seed, length):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def answer(tokens, count):
    """What the checking engine generates."""
    return expected_tokens(np.array(tokens, np.uint32), count, VOCAB)


def small_model(folder, **changes):
    """A config with no weights, for the checking engine."""
    Path(folder, "config.json").write_text(json.dumps(SMALL_CONFIG | changes))
    return folder


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Served:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file

    @property
    def log(self):
        return Path(self._log_file.name).read_text()

    def connect(self, **options):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on ([\w.:\[\]-]+)", self.log)

        self.address = until(listening, 200)[1]
        self.client = Client(self.address, **options)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_idle(self):
        """Wait until nothing is held in any tier, and return the status."""

        def idle():
            status = self.client.status()
            tiers = [rank.device for rank in status.ranks] + [node.host for node in status.nodes]
            busy = status.waiting or any(rank.running or rank.suspended or rank.leases for rank in status.ranks)
            return not busy and all(tier.free + tier.cached == tier.total for tier in tiers) and status

        return until(idle)


@contextmanager
def serve(*arguments, prefix=(), env=None, client=None):
    with tempfile.NamedTemporaryFile() as log:
        command = [*prefix, *KVTIDE, "serve", "--listen", "127.0.0.1:0", "--drain-s", "5", *map(str, arguments)]
        served = Served(subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True), log)
        try:
            served.connect(**client or {})
            with served.client:
                yield served
        finally:
            print(served.log)
            left = [psutil.Process(served.process.pid), *served.descendants()] if served.process.poll() is None else []
            served.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                served.process.wait(20)
            for process in filter(alive, left):
                process.kill()


@contextmanager
def serve_checking(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        engine = "--engine", "checking", "--device", "cpu", "--model", small_model(folder)
        with serve(*engine, *arguments, **options) as served:
            yield served
