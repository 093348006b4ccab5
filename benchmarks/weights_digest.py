"""The speed of the connectors' digest of the weights, beside SHA-256 and a plain copy of the same bytes.

python benchmarks/weights_digest.py [--layers N]

Each runs on one CPU core, and is timed by the CPU time that it takes.
"""

import argparse
import hashlib
import time

import numpy as np
import torch
from tables import print_table
from torch import nn

from kvtide_service.connectors.parameters import parameters_digest

ROUNDS = 7


def measure(layers):
    model = nn.ParameterList(torch.randn(4096, 4096, dtype=torch.bfloat16) for _ in range(layers))
    arrays = [weight.detach().view(torch.uint8).numpy() for weight in model]
    copies, size = [array.copy() for array in arrays], sum(array.nbytes for array in arrays)
    ways = {
        "the digest": lambda: parameters_digest([model]),
        "SHA-256": lambda: [hashlib.sha256(array) for array in arrays],
        "memcpy": lambda: list(map(np.copyto, copies, arrays)),
    }
    speeds = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.process_time()
            assert way()
            speeds[name].append(size / (time.process_time() - start) / 1e9)
    yield f"over {size >> 20} MiB", "GB/s: median", "least", "most"
    for name, found in speeds.items():
        yield name, *(f"{speed:.1f}" for speed in np.percentile(found, [50, 0, 100]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16, help="of 32 MiB each")
    torch.set_num_threads(1)
    print_table("weights digest", measure(parser.parse_args().layers))


if __name__ == "__main__":
    main()
