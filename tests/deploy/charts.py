"""Rendering the chart, and reading what comes out."""

import base64
import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/kvtide"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").iterdir())


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def helm(verb, name, example, values, *flags):
    files = "-f", CHART / f"examples/{example}.yaml", "-f", "-"
    values = {"image": {"repository": "kvtide"}} | values
    return run("helm", *verb.split(), name, CHART, *files, *flags, input=json.dumps(values))


def render(example="cpu", **values):
    return Release(helm("template", "kvtide", example, values))


class Release:
    def __init__(self, manifest):
        self.objects = [found for found in yaml.safe_load_all(manifest) if found]
        self.pods = {"test": self.find("Pod")}
        for item in self.objects:
            if item["kind"] == "RayCluster":
                self.cluster = item["spec"]
                self.head, (self.workers,) = self.cluster["headGroupSpec"], self.cluster["workerGroupSpecs"]
                self.pods |= {"head": self.head["template"], "worker": self.workers["template"]}
            elif item["kind"] in ("Deployment", "DaemonSet"):
                self.pods[item["metadata"]["name"].rpartition("-")[2]] = item["spec"]["template"]

    def find(self, kind, name=""):
        """Of the objects of this kind whose names end so, the one with the shortest name."""
        found = (item for item in self.objects if item["kind"] == kind and item["metadata"]["name"].endswith(name))
        return min(found, key=lambda item: len(item["metadata"]["name"]))

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.find("Secret", name)["data"].items()}

    def container(self, pod, name):
        spec = self.pods[pod]["spec"]
        return next(one for one in spec["containers"] + spec.get("initContainers", []) if one["name"] == name)

    @property
    def config(self):
        return yaml.safe_load(self.find("ConfigMap")["data"]["kvtide.yaml"])
