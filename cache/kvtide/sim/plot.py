"""Drawing a simulation."""

from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide.sim.replay import Sample
from kvtide.sim.sweep import Point

HELD = "#1f6fb2"
CACHED = "#b5d3ec"
WAITING = "#8a8a8a"
SUSPENDED = "#d9822b"


def check_plot_path(path: Path) -> None:
    """Refuse a path that cannot be written, before a long run and not after it."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot tell what kind of image {path} is. End its name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}.")


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None


def plot_over_time(samples: list[Sample], path: Path) -> None:
    over_time = Sample(*np.array(samples).reshape(-1, len(Sample._fields)).T)
    figure = Figure(figsize=(9, 7), layout="constrained")
    device, host, requests = figure.subplots(3, sharex=True)
    for axes, name, held, cached in (
        (device, "device", over_time.device_held, over_time.device_cached),
        (host, "host tier", over_time.host_held, over_time.host_cached),
    ):
        axes.stackplot(over_time.time_s, 100 * held, 100 * cached, labels=["held", "cached"], colors=[HELD, CACHED])
        axes.set(ylabel=f"{name}, % of total", ylim=(0, 100))
    for name, color in (("running", HELD), ("suspended", SUSPENDED), ("waiting", WAITING)):
        requests.plot(over_time.time_s, getattr(over_time, name), label=name, color=color)
    requests.set(ylabel="requests", xlabel="simulated seconds", ylim=(0, None))
    for axes in figure.axes:
        axes.margins(x=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    save(figure, path)


def plot_sweep(points: list[Point], layout: Layout, path: Path) -> None:
    _, learned, lru = np.array(points).T
    sizes_gib = [layout.bytes_for(point.cache_tokens) / 2**30 for point in points]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, rates, color in (("learned", learned, HELD), ("lru", lru, WAITING)):
        axes.semilogx(sizes_gib, 100 * rates, "o-", label=name, color=color)
    axes.set(xlabel="GiB of cache", ylabel="simulated hit rate, % of prompt tokens", ylim=(0, None))
    axes.legend(frameon=False)
    save(figure, path)
