"""Lets SGLang's cache code be imported on a machine without its kernels."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import transformers.image_utils
import transformers.processing_utils  # noqa: F401  (it must learn that torchvision is absent before the stand-in)


class StandIns:
    """For two packages that SGLang imports, and that its cache never calls on a CPU."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ("torchvision", "sgl_kernel") else None

    def create_module(self, spec):
        return MagicMock(name=spec.name)

    def exec_module(self, module):
        pass


def stand_in():
    sys.meta_path.append(StandIns())
