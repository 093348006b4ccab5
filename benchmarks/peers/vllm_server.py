"""Running the official `vllm serve` on a CPU, from .venv-vllm, and calling it.

As a script, it prints the arguments with which vLLM runs on a CPU.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

HERE = Path(__file__).resolve().parent
VLLM = HERE.parents[1] / ".venv-vllm/bin/vllm"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_ANY_DEVICE = {
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache, /pause and /collective_rpc
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENVIRONMENT = ON_ANY_DEVICE | {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so a single worker runs in the scheduler's process, as on a GPU
    "OMP_NUM_THREADS": "1",
}
STAND_INS = "--enforce-eager", "--worker-cls", "vllm_on_cpu.Worker", "--compilation-config", '{"custom_ops": ["none"]}'
STAND_INS += "--kernel-config", '{"enable_jit_warmup": false}'
OWN_PROCESS = "--distributed-executor-backend", "mp"  # for a single worker
CONNECTOR = {
    "kv_connector": "KVTideConnector",
    "kv_connector_module_path": "kvtide_service.connectors.vllm",
    "kv_role": "kv_both",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def call(url, body=None, headers=()):
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json", **dict(headers)})
    return build_opener(ProxyHandler({})).open(request, timeout=200)


class Server:
    """With a socket's name it has the connector, and all else about that is vLLM's default.

    With `on_gpu` it is the vLLM of the caller's own environment, with no stand-ins.
    """

    def __init__(self, kvtide_socket, *flags, model=SMOLLM2, on_gpu=False):
        port = free_port()
        self.address, self._log = f"http://127.0.0.1:{port}", tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main"] if on_gpu else [VLLM]
        command += "serve", model, "--host", "127.0.0.1", "--port", port
        command += ("--gpu-memory-utilization", 0.01) if on_gpu else ("--dtype", "float32", *STAND_INS)
        command += "--max-model-len", 2048, "--block-size", 16, "--kv-cache-memory-bytes", 256 << 20
        if kvtide_socket:
            options = {"kv_connector_extra_config": {"socket": kvtide_socket, "address": self.address}}
            command += "--kv-transfer-config", json.dumps(CONNECTOR | options)
        path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
        self._process = subprocess.Popen(
            [*map(str, command), "--enable-prompt-tokens-details", *flags],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | (ON_ANY_DEVICE if on_gpu else ENVIRONMENT) | {"PYTHONPATH": path},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def stop(self):
        """As Kubernetes does. With --shutdown-timeout it finishes its requests."""
        self._process.terminate()
        self._process.wait(200)

    def wait_ready(self):
        while self._process.poll() is None:
            with suppress(OSError), call(f"{self.address}/health"):
                return self
            time.sleep(0.5)
        raise RuntimeError(f"vLLM has exited:\n{self.log}")

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def metric(self, name):
        """The sum of its series."""
        with call(f"{self.address}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def post(self, path, **body):
        with call(self.address + path, body) as response:
            return json.load(response)

    def cpu_s(self):
        """Of all its processes and threads, by the kernel's clock for each process."""
        pids = self._process.pid, *(child.pid for child in psutil.Process(self._process.pid).children(recursive=True))
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    def open(self, prompt, new_tokens, dp_rank=None, **options):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
        return call(f"{self.address}/v1/completions", body | {"return_token_ids": True} | options, headers)

    def generate(self, prompt, new_tokens, **options):
        """Returns the new tokens, and how many of the prompt's were cached."""
        with self.open(prompt, new_tokens, **options) as response:
            answer = json.load(response)
        return answer["choices"][0]["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def forget(self):
        """Empty vLLM's own prefix cache."""
        assert self.post("/reset_prefix_cache")["success"]

    def reload_weights(self, folder):
        self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})


if __name__ == "__main__":
    print(shlex.join(STAND_INS))
