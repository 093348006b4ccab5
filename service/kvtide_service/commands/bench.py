"""`kvtide bench transfer`."""

import torch

from kvtide.transfer.bench import bench_transfer
from kvtide_service.commands.show import out, print_json, progress, table


def transfer(device: str, size_bytes: int, *, as_json: bool) -> None:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    with progress() as bar:
        rows = list(bar.track(bench_transfer(device, size_bytes), description=f"copying on {device}"))
    if as_json:
        print_json([row._asdict() for row in rows])
        return
    cells = [
        (case, f"{store:.1f} ({store / limit:.0%})", f"{load:.1f} ({load / limit:.0%})", f"{limit:.1f}")
        for case, store, load, limit in rows
    ]
    out.print(table((f"block shape ({device})", "store GB/s", "load GB/s", "contiguous copy GB/s"), cells))
