"""Whole SGLang servers on a CPU, with a tiny random model and kvtide's backend."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import torch
from safetensors.torch import save_file

from connectors.service import ROOT
from serving import VOCAB, free_port, until

BACKEND = {"backend_name": "kvtide", "module_path": "kvtide_service.connectors.sglang", "class_name": "KVTideStorage"}
ADMIN_KEY = "for attaching a backend"
PAGE, HIDDEN, LAYERS = 16, 128, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "dtype": "float32",
}


def random_weights(seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {"model.norm.weight": torch.ones(HIDDEN)}
    for name in ("model.embed_tokens", "lm_head"):
        weights[f"{name}.weight"] = torch.randn(VOCAB, HIDDEN, generator=generator) / 4
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{name}.weight"] = torch.ones(HIDDEN)
        for name in (*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
            weights[f"{layer}.{name}_proj.weight"] = torch.randn(HIDDEN, HIDDEN, generator=generator) / 8
    return weights


def save_model(folder, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors")
    return folder


class Server:
    def __init__(self, process, port, backend, log_file):
        self._backend = backend
        self._process, self.address, self._log_file = process, f"http://127.0.0.1:{port}", log_file

    @property
    def log(self):
        return Path(self._log_file.name).read_text()

    def wait_ready(self):
        def ready():
            assert self._process.poll() is None, self.log[-3000:]
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.address}/model_info", timeout=60).ok

        until(ready, 280)
        return self

    def post(self, path, method="POST", **body):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        response = requests.request(method, self.address + path, json=body, headers=headers, timeout=120, stream=True)
        assert response.ok, response.text
        return response

    def terminate(self):
        self._process.terminate()

    def detach(self):
        self.flush()
        self.post("/hicache/storage-backend", "DELETE")

    def attach(self):
        backend = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config_json": self._backend}
        self.post("/hicache/storage-backend", "PUT", hicache_storage_prefetch_policy="wait_complete", **backend)

    def generate(self, tokens, count=4, **options):
        """The response. Its log-probabilities show KV of other weights even where the tokens are the same."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return self.post("/generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, **options)

    def flush(self):
        """It waits for the pages that are being stored."""
        self.post("/flush_cache?timeout=60")


@contextmanager
def sglang_server(model, socket, *arguments, env=os.environ, is_rank=False, has_tokenizer=False, python=sys.executable):
    port = free_port()
    options = {"socket": socket, "wait_s": 30} | ({"address": f"http://127.0.0.1:{port}"} if is_rank else {})
    backend = json.dumps(BACKEND | {"prefetch_threshold": PAGE, "kvtide": options})
    flags = (
        f"--model-path {model} --port {port} --page-size {PAGE} --max-total-tokens 4096 "
        "--max-running-requests 8 --sleep-on-idle --enable-hierarchical-cache --hicache-ratio 2 "
        "--hicache-storage-backend dynamic --hicache-storage-prefetch-policy wait_complete"
    )
    command = [python, ROOT / "benchmarks/peers/sglang_server.py", *flags.split(), *map(str, arguments)]
    command += ["--hicache-storage-backend-extra-config", backend, "--admin-api-key", ADMIN_KEY]
    command += [] if has_tokenizer else ["--skip-tokenizer-init"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
        server = Server(process, port, backend, log)
        try:
            yield server
        finally:
            print(server.log[-20_000:])
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
