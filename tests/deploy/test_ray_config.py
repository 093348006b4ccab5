"""The config for plain machines. It is only read: the launcher needs machines to log in to."""

import sys

import pytest

from deploy.charts import ROOT, run

pytestmark = pytest.mark.deploy

CHECK = """
import shlex, sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

config = prepare_config(yaml.safe_load(sys.stdin))
validate_config(config)
for role in ("head", "worker"):
    words = shlex.split(config[f"{role}_start_ray_commands"][-1])
    print(start.make_context("start", words[words.index("start") + 1 :]).params["resources"])
"""


def test_ray_accepts_the_config_and_can_parse_its_commands():
    config = (ROOT / "deploy/ray-cluster.yaml").read_text()
    assert run(sys.executable, "-c", CHECK, input=config).splitlines()[-2:] == ['{"TPU": 0}'] * 2
