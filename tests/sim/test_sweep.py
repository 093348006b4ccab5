import json
import subprocess
import sys

import numpy as np

from kvtide.core.pages.keys import chain
from kvtide.sim.workload import conversations, documents
from serving import SMALL_CONFIG


def test_stand_in_keys_are_equal_just_where_real_ones_are():
    requests = conversations(3, 3) + documents(np.array([7, 8, 7]), 2, 700)
    for size in (200, 512, 1024):
        real = [key for request in requests for key in chain(b"", request.prompt(50_000), size)]
        stand_ins = [key for request in requests for key in request.keys(size)]
        assert len(real) > len(set(real)) == len(set(stand_ins)) == len(set(zip(real, stand_ins, strict=True)))


def test_a_sweep_rises_to_all_that_the_trace_repeats_and_is_drawn(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_CONFIG))
    lines = (
        {"timestamp": at, "input_length": 1024, "output_length": 9, "hash_ids": [at % 10, 100 + at % 10]}
        for at in range(40)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "kvtide_service", "simulate", "--model", "config.json", "--sweep"]
    flags = ["--trace", "trace.jsonl", "--json", "--plot", "sweep.png"]
    points = json.loads(subprocess.check_output(command + flags, cwd=tmp_path))["sweep"]
    assert [(point["cache_tokens"], point["lru"]) for point in points[-2:]] == [(8192, 0), (16384, 0.75)]
    assert points[-1]["learned"] == 0.75
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert refused.returncode and "--trace" in refused.stderr
