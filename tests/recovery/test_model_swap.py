"""A service that comes back with another model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtide_service import Client, InvalidRequest, Range
from serving import answer, free_port, kvtide, save_tokenizer, serve, until

pytestmark = pytest.mark.recovery


def test_after_a_change_of_model_no_answer_goes_on_and_no_old_prompt_is_read(tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    flags = "--engine", "checking", "--device", "cpu", "--device-tokens", 4096, "--listen", address, "--drain-s", 0
    save_tokenizer(tmp_path / "old", "abc")
    save_tokenizer(tmp_path / "new", "acb")
    monkeypatch.chdir(tmp_path)
    with (
        Client(address, reconnect_s=200) as described,
        Client(address, reconnect_s=200) as kv,
        ThreadPoolExecutor() as threads,
    ):
        with serve(*flags, "--model", "./old"):
            assert described.describe().model == str(tmp_path / "old")
            assert kvtide("generate", "b", address, "--max-new-tokens", 2, cwd="/").returncode == 0
            for name in "./old", described.describe().model:
                kv.invalidate(model=name)
            begun = kv.stream([1], 4000, request_id="begun")
            next(begun)
            kv.suspend("begun")
            described.admit([1], 4095, ttl=60)
            waiting = threads.submit(kv.generate, [2], 100, request_id="waiting")
            until(lambda: "waiting" in [wait.request_id for wait in kv.status().waiting])
        with serve(*flags, "--model", "./new", "--kv-dtype", "fp16"):
            with pytest.raises(InvalidRequest, match="other weights"):
                list(begun)
            with pytest.raises(InvalidRequest, match="another tokenizer"):
                waiting.result()
            calls = [
                lambda: described.generate([1], 2),
                lambda: described.admit([1], 2),
                lambda: described.lookup([1]),
                lambda: described.prefetch([1]),
                lambda: described.retain([1], [Range(50)]),
                lambda: list(described.export_kv([1])),
            ]
            described.wait_ready()
            for call in calls:
                with pytest.raises(InvalidRequest, match="another tokenizer"):
                    call()
            described.describe()
            assert described.generate([1], 2).tokens == answer([1], 2)
