"""The manual's samples run, its commands parse, and its links lead somewhere."""

import json
import re
import shlex
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.arena import Arena
from kvtide.sim.traces import read_trace
from kvtide_service.cli import app
from kvtide_service.settings.config import Settings
from manual import NEED_A_SERVICE, PAGES, samples
from serving import small_model


def given_for_library():
    def project(layer, tokens, positions):
        return (torch.ones(len(tokens), heads, 64) for heads in (9, 3, 3))

    return {"prompt": list(range(40)), "layers": 30, "project": project, "attend": lambda *tensors: None, "token": 7}


def given_for_transfer():
    (arena := Arena.create(4096, 1)).commit(0)
    copy = Copy(1, "offload", (Part(0, np.array([0]), np.array([0])),))
    return {
        "pools": [torch.ones(1, 2, 64, dtype=torch.uint8)],
        "arena": arena,
        "wake": Event(),
        "slabs": 1,
        "copy": copy,
    }


GIVEN = {"library": given_for_library, "transfer": given_for_transfer}


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python") and page not in NEED_A_SERVICE])
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conversation_trace.jsonl").write_text(samples("traces", "json")[0])
    for sample in samples(page, "python"):
        exec(sample, GIVEN.get(page, dict)())


def test_the_sample_files_are_read(tmp_path):
    for at, text in enumerate(samples("traces", "json|csv")):
        (path := tmp_path / ["mooncake.jsonl", "azure.csv", "weka.json"][at]).write_text(text)
        assert [request.output_tokens for request in read_trace(path)] == [[500], [50], [20, 5]][at]
    (path := tmp_path / "kvtide.yaml").write_text(samples("configuration", "yaml")[0])
    assert Settings.load({}, path).host_size == 40 << 30


def commands():
    for page in PAGES:
        for line in "".join(samples(page, "sh")).replace("\\\n", "").splitlines():
            if found := re.match(r"(?:\.venv/bin/)?kvtide (.*)", line):
                yield found[1]


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_parses_and_its_settings_are_valid(line):
    name, *arguments = shlex.split(line, comments=True)
    parsed = SimpleNamespace(**typer.main.get_command(app).commands[name].make_context(name, arguments).params)
    if name == "serve":
        Settings.load({key: value for key in Settings.model_fields if (value := getattr(parsed, key)) is not None})


@pytest.mark.parametrize("line", [line for line in commands() if line.startswith(("plan", "simulate"))])
def test_a_command_that_needs_no_service_runs_on_a_small_model(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.jsonl").write_text(samples("traces", "json")[0])
    arguments = shlex.split(line.replace("FILE", "trace.jsonl"))
    arguments += "--model", str(small_model(tmp_path, hidden_size=2048, max_position_embeddings=16384))
    if "--requests" in arguments:
        arguments += "--requests", "4"
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert re.search(r"in steady state|[14] finished, 0 refused|Simulated, in blocks", output)
    assert all(Path(name).exists() for name in arguments if name.endswith(".png"))


def test_plan_prints_what_the_sizing_guide_shows(tmp_path):
    qwen = {"model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 3584, "num_attention_heads": 28}
    (tmp_path / "config.json").write_text(json.dumps(qwen | {"num_key_value_heads": 4}))
    plans = [line for line in samples("guides/sizing", "sh") if line.startswith("kvtide plan")]
    assert plans
    for command, shown in zip(plans, samples("guides/sizing", "text"), strict=True):
        arguments = [*shlex.split(command)[1:], "--model", str(tmp_path)]
        printed = " ".join(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.split())
        for line in shown.splitlines():
            assert " ".join(line.split()) in printed


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", PAGES[page].read_text())
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], target
