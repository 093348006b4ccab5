"""The image that `make test-image` has built, run by buildah in a chroot."""

import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack

import psutil
import pytest

from deploy.charts import run
from serving import Served
from tiny_models import save_tiny

pytestmark = [pytest.mark.image, pytest.mark.timeout(900)]


def test_the_image_serves_a_request_and_is_not_root(tmp_path):
    buildah = shlex.split(os.environ["BUILDAH"])
    model = save_tiny("llama", tmp_path)
    run("chmod", "-R", "a+rX", model)
    with ExitStack() as stack:
        limits = "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"  # buildah's own may be more than we have
        container = run(*buildah, "from", "--pull=never", *limits, "kvtide").strip()
        stack.callback(run, *buildah, "rm", container)
        inside = [*buildah, "run", "--network=host", f"--volume={model}:/model:ro", container, "--"]
        assert run(*inside, "id", "-u").strip() == "10001"
        run(*inside, "gcc", "--version")

        log = stack.enter_context(tempfile.NamedTemporaryFile())
        command = [*inside, "kvtide", "serve", "--model=/model", "--listen=127.0.0.1:0", "--device-tokens=256"]
        served = Served(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)), log)
        stack.callback(lambda: served.process.poll() is None and list(map(psutil.Process.kill, served.descendants())))
        served.connect()
        with served.client as kv:
            first, again = (kv.generate(list(range(1, 80)), 8, ignore_eos=True) for _ in range(2))
        assert len(first.tokens) == 8 and again.tokens == first.tokens and again.cached.device == 64
