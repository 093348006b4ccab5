import re
from pathlib import Path

import pytest

from kvtide.errors import InputError
from kvtide_service.config import Settings
from kvtide_service.workloads import Planning


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40GiB", 40 << 30),
        ("40Gi", 40 << 30),
        ("40GB", 40 * 10**9),
        ("40000000000", 40 * 10**9),
        ("1.5 gib", 3 << 29),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert Settings.load({"model": "m", "host_size": text}).host_size == size


@pytest.mark.parametrize("text", ["-1GiB", "1,5GiB", "4e10", "40 GiB each", "GiB", ""])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="--host-size cannot be"):
        Settings.load({"model": "m", "host_size": text})


def test_flags_win_over_the_environment_which_wins_over_the_file(tmp_path, monkeypatch):
    file = tmp_path / "kvtide.yaml"
    file.write_bytes(
        "\ufeff# ours\r\nModel: m\r\nranks: 1\r\nblock-size: 1\r\nmax_queue: 1\r\ndtype: BFloat16\r\n".encode()
    )
    monkeypatch.setenv("KVTIDE_RANKS", "2")
    monkeypatch.setenv("KVTIDE_BLOCK_SIZE", "2")
    monkeypatch.setenv("KVTIDE_MAX_ATTENTION_WINDOW", "8,16")
    settings = Settings.load({"ranks": "3"}, file)
    assert (settings.ranks, settings.block_size, settings.max_queue) == (3, 2, 1)
    assert (settings.dtype, settings.max_attention_window) == ("bf16", (8, 16))
    assert Planning.load({}, file).ranks == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: m\nhost_sise: 1", "unknown setting, host_sise"),
        ("model: m\nranks: 0", "ranks in .*kvtide.yaml cannot be 0"),
        ("model: m\n\tranks: 1", "not YAML.*line 2"),
        ("model: m\nmodel: n", "line 2 .* repeats the key of line 1"),
        ("model=m", "a setting on each line"),
        ("", "--model is missing"),
    ],
)
def test_a_faulty_file_is_refused_in_one_line(tmp_path, text, cause):
    (file := tmp_path / "kvtide.yaml").write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        Settings.load({}, file)
    assert "\n" not in str(raised.value)


def test_every_setting_is_in_the_manual():
    manual = Path(__file__).parents[2].joinpath("docs/configuration.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` ", manual, re.MULTILINE)) == Settings.model_fields.keys()
