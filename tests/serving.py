"""Running the real `kvtide` command in tests."""

import json
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import trustme
from prometheus_client.parser import text_string_to_metric_families

from kvtide.engines.checking import expected_logprobs, expected_tokens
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


def logprobs(tokens, top):
    """The `logprobs` and `top_logprobs` that the checking engine gives with these tokens."""
    rows = expected_logprobs(np.array(tokens, np.uint32), VOCAB).tolist()
    return [row[0][1] for row in rows], [dict(row[1 : 1 + top]) for row in rows]


def small_model(folder, **changes):
    """A config with no weights, for the checking engine."""
    Path(folder, "config.json").write_text(json.dumps(SMALL_CONFIG | changes))
    return folder


def save_tokenizer(folder, words):
    from tokenizers import Tokenizer, models

    folder.mkdir(exist_ok=True)
    vocabulary = {word: token for token, word in enumerate(words)}
    Tokenizer(models.WordLevel(vocabulary, unk_token=words[0])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return small_model(folder)


def free_port(count=1):
    """The first of so many in a row, below the range from which the kernel hands ports out."""
    while True:
        first = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def ray_folders(processes):
    folders = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            folders.update(re.findall(r"/tmp/kvtide-\w+", " ".join(process.cmdline())))
    return folders


def mount(folder, files):
    """Replace a folder's files all at once, as Kubernetes does with a mounted Secret."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, data in files.items():
        (version / name).write_bytes(data)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


class Secrets:
    """Tokens and certificates in a folder, for a service on 127.0.0.1."""

    def __init__(self, folder):
        self.tokens = {name: secrets.token_hex(16) for name in ("operator", "ann", "bob")}
        self.file, self.ca, self.cert, self.key = (Path(folder, name) for name in ("tokens.yaml", "ca", "cert", "key"))
        self.file.write_text("operator: {operator}\ntenants:\n  ann: {ann}\n  bob: {bob}\n".format(**self.tokens))
        authority = self.authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        issued = authority.issue_cert("127.0.0.1")  # it does for a client too
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
        self.flags = "--tokens-file", self.file, "--tls-cert", self.cert, "--tls-key", self.key

    def access(self, name):
        return {"token": self.tokens[name], "tls_ca": self.ca, "tls_cert": self.cert, "tls_key": self.key}

    def header(self, name):
        return [("authorization", f"Bearer {self.tokens[name]}")]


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

    @property
    def http_port(self):
        return int(re.search(r"metrics on http://127.0.0.1:(\d+)", self.log)[1])

    def get(self, path):
        with urlopen(f"http://127.0.0.1:{self.http_port}{path}", timeout=30) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        samples = (s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples)
        return sum(s.value for s in samples if s.name == f"kvtide_{name}" and labels.items() <= s.labels.items())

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
            kill_all(left)


class Supervised(ExitStack):
    """A service with the checking engine that can be started again at the same address, with a client that stays."""

    def __init__(self, *arguments, **options):
        super().__init__()
        self.address, self._options = f"127.0.0.1:{free_port()}", options
        model = small_model(self.enter_context(tempfile.TemporaryDirectory()))
        self._arguments = "--engine", "checking", "--device", "cpu", "--model", model, "--listen", self.address
        self._arguments += arguments
        self._running = self.enter_context(ExitStack())
        self.client = self.enter_context(Client(self.address))

    def __enter__(self):
        self.start()
        return self

    def start(self):
        self.served = self._running.enter_context(serve(*self._arguments, **self._options))

    def stop(self):
        self._running.close()

    def kill(self):
        processes = self.served.descendants()
        self.served.process.kill()
        self.served.process.wait()
        until(lambda: not any(map(alive, processes)))
        self.stop()


@contextmanager
def serve_checking(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        engine = "--engine", "checking", "--device", "cpu", "--model", small_model(folder)
        with serve(*engine, *arguments, **options) as served:
            yield served
