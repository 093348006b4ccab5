"""Tokens of real bf16 KV per host byte, through a churned host tier, packed and raw. Prints a Markdown table.

The KV of 1,024 tokens of prose is stored again and again under new keys, 8 to 16 MiB at a time, until a tier of 2 GiB
has turned over twice. Every page that is left is then loaded, and checked bit for bit. Larger stores lower the ratio.
The constants of the packed format were chosen on the KV of these two models.
"""

import argparse
from contextlib import closing

import numpy as np
import torch
from real_kv import BLOCK_SIZE, SMOLLM2, real_kv
from tiers import Tiers
from torch import Tensor

from kvtide.core.packing import RAW, PackedFormat, Packing
from kvtide.transfer.open import open_mover

OUTLIERS = [3, 17, 40, 50]  # channels of a head


def tokens_held(kv: Tensor, budget_bytes: int, packs: bool) -> tuple[int, float]:
    """After churn by stores of 8 to 16 MiB: the tokens that come back intact, and the share of pages that packed."""
    want = kv.bfloat16().view(torch.uint8).view(len(kv), 1, -1)
    pool, size, random = want.clone(), want.shape[2], np.random.default_rng(0)
    packing = Packing({size: PackedFormat.of(size).size_bytes})
    least = -(-packing.least_bytes // size)
    with closing(Tiers(pool, budget_bytes, packing if packs else RAW, open_mover)) as tiers:
        tiers.grow()
        written = tiers.churn(lambda: [random.permutation(len(pool))[: random.integers(least, 2 * least)]], random)
        page_pool = tiers.host.pool
        keys = page_pool.keys_of(np.flatnonzero(page_pool.keyed))
        for first in range(0, len(keys), len(pool)):
            some = keys[first : first + len(pool)]
            tiers.run([tiers.load(np.arange(len(some)), some)])
            if not torch.equal(pool[: len(some)], want[[written[key] for key in some]]):
                raise RuntimeError("a round trip changed some pages")
        return len(keys) * BLOCK_SIZE, tiers.host.counters["packed_pages"] / len(written)


def scaled(kv: Tensor, heads: slice) -> Tensor:
    outliers = kv.clone()
    outliers[:, :, 0, :, heads, OUTLIERS] *= 256
    return outliers


def entropy_bits(values: Tensor) -> float:
    shares = torch.bincount(values.view(torch.uint16).flatten().int()) / values.numel()
    return float(torch.special.entr(shares).sum() / np.log(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMOLLM2, "openai-community/gpt2"])
    parser.add_argument("--budget-mib", type=int, default=2048)
    args = parser.parse_args()
    budget_bytes, bounds = args.budget_mib << 20, []
    print(
        "| model | K channels scaled by 256 | pages packed | tokens, raw | tokens, packed | / raw | / budget |\n"
        + "|---" * 7
        + "|"
    )
    for name in args.models:
        kv = real_kv(name, 1024)
        raw, _ = tokens_held(kv, budget_bytes, packs=False)
        ideal = budget_bytes / kv[0].bfloat16().nbytes * BLOCK_SIZE  # raw, with no slab waste at all
        for label, heads in (("none", np.s_[:0]), ("4 in each layer", np.s_[:1]), ("4 in each head", np.s_[:])):
            held, share = tokens_held(scaled(kv, heads), budget_bytes, packs=True)
            print(
                f"| {name} | {label} | {share:.1%} | {raw:,} | {held:,} | {held / raw:.3f} | {held / ideal:.3f} |",
                flush=True,
            )
        bf16, fp16 = (16 / entropy_bits(kv.to(dtype)) for dtype in (torch.bfloat16, torch.float16))
        bounds.append(f"{name}: no code for single values can beat {bf16:.2f}x in bf16, or {fp16:.2f}x in fp16")
    print("", *bounds, sep="\n")


if __name__ == "__main__":
    main()
