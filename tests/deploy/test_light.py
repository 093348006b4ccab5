"""kvtide-light, as `make test-deploy` has installed it into a clean environment."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

import kvtide_service
from manual import ROOT, samples
from serving import answer, serve_checking

pytestmark = pytest.mark.deploy

LIGHT = ROOT / ".venv-light"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, check=True):
    done = subprocess.run(list(map(str, command)), env=CLEAN, cwd="/", capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stderr
    return done


def test_the_two_distributions_have_one_version_and_the_same_ranges():
    full, light = (tomllib.loads((at / "pyproject.toml").read_text())["project"] for at in (ROOT, ROOT / "light"))
    assert full["version"] == light["version"] == kvtide_service.__version__
    needed = {*light["dependencies"], *light["optional-dependencies"]["gateway"]}
    assert needed <= set(full["dependencies"])


def test_it_takes_less_than_150_mb():
    assert int(run("du", "-s", "--block-size=1", LIGHT).stdout.split()[0]) < 150e6


def test_it_runs_the_readmes_sample_and_the_commands_that_call_a_service():
    with serve_checking("--device-tokens", 4096, "--host-size", "4MiB") as served:
        sample = samples("README", "python")[0].replace("127.0.0.1:50051", served.address)
        assert run(LIGHT / "bin/python", "-c", sample).stdout.startswith(str(answer([504, 426, 553], 16)))
        assert json.loads(run(LIGHT / "bin/kvtide", "status", served.address, "--json").stdout)["ranks"]
        for command in ["status"], ["budget", "2MiB"]:
            assert "node" in run(LIGHT / "bin/kvtide", *command, served.address).stdout


@pytest.mark.parametrize(
    ("command", "install"),
    [("serve --engine none", "kvtide"), ("plan --model x", "kvtide"), ("gateway", "kvtide-light[gateway]")],
)
def test_a_command_that_needs_more_says_what_to_install(command, install):
    done = run(LIGHT / "bin/kvtide", *command.split(), check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.endswith(f"which kvtide-light leaves out. Install {install}.")


@pytest.mark.parametrize("removed", ["kvtide", "kvtide-light"])
def test_with_both_installed_the_full_one_is_used_and_either_can_be_removed(removed, tmp_path):
    def is_light():
        return "kvtide_light" in run(python, "-c", "import kvtide_service.limits as one; print(one.__file__)").stdout

    python = tmp_path / "bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(*pip, "install", "--no-index", "--no-deps", "--no-compile", *LIGHT.glob("wheels/*.whl"))
    assert not is_light()
    run(*pip, "uninstall", "--yes", removed)
    assert is_light() == (removed == "kvtide")
