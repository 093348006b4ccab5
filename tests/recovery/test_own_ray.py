"""The Ray that the service starts for itself: when it fails, and when the terminal closes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import alive, answer, kvtide, prompt, serve_checking, until

pytestmark = pytest.mark.recovery

QUICK_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1000",
}


@pytest.mark.parametrize(
    ("name", "number", "cause"),
    [
        ("raylet", signal.SIGKILL, "its raylet has exited"),
        ("gcs_server", signal.SIGKILL, "its gcs_server has exited"),
        ("raylet", signal.SIGSTOP, "has stopped answering"),
    ],
)
def test_when_ray_fails_the_service_exits_with_one_line_and_leaves_nothing(name, number, cause, tmp_path):
    folder = tmp_path / "a folder whose path is too long for a socket"
    folder.mkdir()
    with serve_checking("--device-tokens", 256, env=os.environ | QUICK_CHECKS | {"TMPDIR": str(folder)}) as served:
        processes = served.descendants()
        assert list(folder.glob("kvtide-*/session_*"))
        next(process for process in processes if process.name() == name).send_signal(number)
        assert served.process.wait(100) == 1
        assert "Traceback" not in served.log
        assert served.log.splitlines()[-1].startswith("kvtide: Ray has failed") and cause in served.log
        until(lambda: not any(map(alive, processes)))
    assert not list(folder.glob("kvtide-*"))


def test_a_lost_rank_shows_until_it_is_back_and_a_terminal_that_closes_drains_the_service(request):
    # Under nohup the service would inherit that SIGHUP is ignored, and would keep to that.
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))
    flags = "--device-tokens", 4096, "--drain-s", 60, "--metrics-listen", "127.0.0.1:0"
    terminal, its_end = os.openpty()
    in_terminal = "sh", "-c", f'exec "$@" <{os.ttyname(its_end)}', "--"  # a session's leader takes the first it opens
    with serve_checking(*flags, prefix=in_terminal) as served, ThreadPoolExecutor() as threads:
        kv = served.client
        os.killpg(served.process.pid, signal.SIGHUP)  # while the terminal is there, it only reloads
        pid = kv.status().ranks[0].pid
        os.kill(pid, signal.SIGSTOP)
        until(lambda: served.metric("faults", part="rank"))
        assert "failed: rank 0: its process does not answer" in kvtide("status", served.address).stdout
        os.kill(pid, signal.SIGKILL)
        until(lambda: ["restarted" in fault.cause for fault in kv.status().faults] == [True])
        until(lambda: (status := kv.status()).ready and not status.faults, 200)

        lease = kv.admit([1], 4095, ttl=60)
        waiting = threads.submit(kv.generate, prompt(1, 50), 100)
        until(lambda: kv.status().waiting)
        os.close(its_end)
        os.close(terminal)
        for _ in range(2):
            os.killpg(served.process.pid, signal.SIGHUP)
            until(lambda: not kv.status().ready)
        kv.release(lease)
        assert waiting.result().tokens == answer(prompt(1, 50), 100)
        assert served.process.wait(60) == 0
