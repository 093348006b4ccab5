"""What a disk tier brings back when the whole service starts again."""

import os
from pathlib import Path

import pytest

from kvtide_service import Cached
from serving import Supervised, answer, kvtide, prompt, small_model, until

pytestmark = pytest.mark.recovery

SIZES = "--device-tokens", 1024, "--block-size", 16, "--host-size", "256KiB"


def test_a_prefix_outlasts_a_stop_and_a_crash_but_not_an_invalidation_or_damage(tmp_path):
    first, second, gone, damaged = (prompt(seed, 257) for seed in range(4))
    flags = *SIZES, "--disk-path", tmp_path / "disk", "--disk-size", "1MiB"

    def written(kv, tokens, **options):
        before = kv.status().nodes[0].counters["disk_written_bytes"]
        kv.generate(tokens, 1, **options)
        until(lambda: kv.status().nodes[0].counters["disk_written_bytes"] == before + 256 * 64)

    with Supervised(*flags) as service:
        kv = service.client
        written(kv, gone, salt="gone")
        unpurged = {path: path.read_bytes() for path in Path(tmp_path, "disk").glob("*/0*")}
        assert kv.invalidate(salt="gone").disk_bytes == 256 * 64
        refused = kvtide(
            "serve", "--engine", "checking", "--model", small_model(tmp_path), *flags, "--listen", "127.0.0.1:0"
        )
        assert refused.returncode and "another kvtide is using" in refused.stderr.splitlines()[-1]
        kv.generate(first, 1)
        service.stop()

        for path, data in unpurged.items():  # as if the disk had missed the purge
            path.write_bytes(data)
        service.start()
        assert kv.lookup(first)[0].cached == Cached(disk=256)
        result = kv.generate(first, 30)
        assert (result.cached, result.tokens) == (Cached(disk=256), answer(first, 30))
        until(lambda: kv.status().nodes[0].counters["disk_written_bytes"] == 16 * 64)  # the answer's one full block
        written(kv, second)
        written(kv, damaged)
        service.kill()

        newest = max(Path(tmp_path, "disk").glob("*/*.pages"))
        with newest.open("r+b") as file:
            file.seek(-6 * 16 * 64, os.SEEK_END)
            file.write(b"wrong")
        service.start()
        assert kv.prefetch(second).device_tokens == 256
        assert kv.generate(second, 30).tokens == answer(second, 30)
        assert kv.generate(gone, 1, salt="gone").cached == Cached()
        result = kv.generate(damaged, 30)
        assert (result.cached, result.tokens) == (Cached(disk=160), answer(damaged, 30))
        status = service.served.wait_idle()
        assert (status.nodes[0].counters["disk_bad_pages"], status.cache.missed_tokens["load_failed"]) == (1, 96)
