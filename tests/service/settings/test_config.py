import re
from pathlib import Path

import pytest

from kvtide.errors import InputError
from kvtide_service.settings.config import Settings, parse_size
from kvtide_service.settings.workloads import Planning, Simulation


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40GiB", 40 << 30),
        ("40Gi", 40 << 30),
        ("40GB", 40 * 10**9),
        ("40000000000", 40 * 10**9),
        ("1.5 gib", 3 << 29),
        ("0", 0),
        ("40B", 40),
        ("1000000", 10**6),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert Settings.load({"model": "m", "host_size": text}).host_size == size


@pytest.mark.parametrize("text", ["-1GiB", "1,5GiB", "4e10", "40 GiB each", "GiB", ""])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="--host-size cannot be"):
        Settings.load({"model": "m", "host_size": text})


@pytest.mark.parametrize("name", ["host_size", "device_size", "disk_size", "max_request_memory"])
@pytest.mark.parametrize("text", ["40", "0.9", "40960"])
def test_a_small_size_with_no_unit_is_refused_wherever_it_is_set(name, text, tmp_path, monkeypatch):
    cause = f"cannot be '?{text}'?: with no unit that is {text} bytes"
    (file := tmp_path / "kvtide.yaml").write_text(f"{name}: {text}")
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} {cause}"):
        Settings.load({"model": "m", name: text})
    with pytest.raises(InputError, match=f"kvtide.yaml {cause}"):
        Settings.load({"model": "m"}, file)
    monkeypatch.setenv(f"KVTIDE_{name.upper()}", text)
    with pytest.raises(InputError, match=f"KVTIDE_{name.upper()} {cause}"):
        Settings.load({"model": "m"})


def test_a_budget_and_a_link_rate_need_a_unit_too():
    with pytest.raises(InputError, match="the budget cannot be '40': with no unit"):
        parse_size("the budget", "40")
    with pytest.raises(InputError, match="--link-rate cannot be '50': with no unit"):
        Simulation.load({"model": "m", "link_rate": "50"})


def test_a_rate_with_a_thousands_separator_is_refused():
    with pytest.raises(InputError, match=r"--prefill-rate cannot be '30\.000'.*thousands separator"):
        Simulation.load({"model": "m", "prefill_rate": "30.000"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_attention_window: 128,256", (128, 256)),
        ("max_attention_window: 32, 768", (32, 768)),
        ("max_attention_window: [32,768]", (32, 768)),
        ("max_attention_window: 4096", (4096,)),
        ("device_tokens: 0100", 100),
        ("device_tokens: 1.2e+07", 12_000_000),
        ("host_size: 40_000_000_000", 40 * 10**9),
        ("drain_s: 1.500", 1.5),
    ],
)
def test_a_number_in_the_file_means_what_it_says(line, expected, tmp_path):
    (file := tmp_path / "kvtide.yaml").write_text(line)
    assert getattr(Settings.load({"model": "m"}, file), line.partition(":")[0]) == expected


@pytest.mark.parametrize("text", ["4,096", "32,768", "32,767", "128,000", "1024,8,192", "4 096", "4.000", "[1,024]"])
def test_a_window_with_a_thousands_separator_is_refused(text, tmp_path):
    (file := tmp_path / "kvtide.yaml").write_text(f"max_attention_window: {text}")
    for flags, source in ({"max_attention_window": text}, None), ({}, file):
        with pytest.raises(InputError, match="thousands separator"):
            Settings.load({"model": "m"} | flags, source)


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
        ("model:\u00a0m\nranks: 1", "not YAML.*no-break spaces"),
        ("model: m\nmodel: n", "line 2 .* repeats the key of line 1"),
        ("model: m\nhost-size: 1GB\nhost_size: 2GB", "sets host_size twice"),
        ("model: m\ndevice_tokens: 8.000", "thousands separator"),
        ("model: m\ndevice_tokens: 8,000", "thousands separator"),
        ("model: m\ndraft_tokens: on", "should be a number"),
        ("model: m\nhost_size: true", "should be a size"),
        ("model: m\ndrain_s: 1:30", "drain_s .* cannot be '1:30'"),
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
    manual = Path(__file__).parents[3].joinpath("docs/configuration.md").read_text()
    table = manual.partition("## Settings by topic")[2].partition("##")[0]
    assert set(re.findall(r"`(\w+)`", table)) == Settings.model_fields.keys()


def test_a_choice_may_be_written_in_any_case_and_with_hyphens():
    settings = Settings.load({"model": "m", "device": "CPU", "peer_transport": "NIXL-TCP"})
    assert (settings.device, settings.peer_transport) == ("cpu", "nixl_tcp")
