"""How soon each kind of block comes back, and so what a cache of a given size should keep."""

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints

# Ages are counted in requests, in buckets that grow by a quarter.
EDGES: Ints = np.unique(np.append(0, 1.25 ** np.arange(80)).astype(np.int64))
AGES = len(EDGES) - 1
LIMITS: list[int] = EDGES[1:-1].tolist()  # an age's bucket is how many of these it has reached
TRAIT_DOUBT = 8.0  # how many returns it takes to half believe that a trait matters
AGE_DOUBT = 8.0  # and that a kind has its own pattern over the ages
TIE = 1.3  # worths within this factor of a plan's cut are taken for equal


def hazards(returns: Floats, exposure: Floats, blocks_a_return: float) -> Floats:
    """The rate at which blocks come back, by their traits and age: [*traits, ages], as are the first two.

    Blocks return together, so evidence counts in returns. With little of it a kind is like the kinds that share its
    traits, and with none all are alike.
    """
    traits = tuple(range(returns.ndim - 1))
    rate: Floats = returns.sum(axis=traits) / (exposure.sum(axis=traits) + 1e-9) * np.ones_like(returns)
    for trait in 2 * traits:
        others, doubt = tuple(set(range(returns.ndim)) - {trait}), TRAIT_DOUBT * blocks_a_return
        expected = (rate * exposure).sum(axis=others, keepdims=True)
        rate *= (returns.sum(axis=others, keepdims=True) + doubt) / (expected + doubt)
    doubt = AGE_DOUBT * blocks_a_return
    rate *= (_blur(returns) + doubt) / (_blur(rate * exposure) + doubt)
    return rate


def _blur(values: Floats) -> Floats:
    ages = np.arange(values.shape[-1])
    blurred: Floats = values @ np.exp(-(((ages[:, None] - ages) / 3) ** 2))
    return blurred


def worth(rates: Floats) -> Floats:
    """[kinds, ages] hits for each unit of memory-time, if a block is kept for as long as pays best.

    It never rises with age, since a block cannot be kept later without being kept now.
    """
    widths = np.diff(EDGES[: rates.shape[1] + 1])
    leaving = np.minimum(rates * widths, 4.0) + 1e-12
    gain = np.exp(leaving - leaving.cumsum(axis=1)) * -np.expm1(-leaving)
    # Summed from the oldest age down, so that the few blocks that live long are not lost in rounding.
    gains, costs = (np.cumsum(x[:, ::-1], axis=1)[:, ::-1] for x in (gain, gain / leaving * widths))
    best = gains / costs
    for span in range(1, min(24, len(widths))):
        ratio = (gains[:, :-span] - gains[:, span:]) / (costs[:, :-span] - costs[:, span:] + 1e-300)
        np.maximum(best[:, :-span], ratio, out=best[:, :-span])
    return np.minimum.accumulate(best, axis=1)


def kept(worths: Floats, waiting: Floats, sizes: Floats) -> Floats:
    """[sizes, kinds, ages] the share of the waiting blocks that a cache of each size keeps, the worthiest first."""
    _, level = np.unique(-worths.ravel(), return_inverse=True)
    blocks = np.bincount(level, waiting.ravel())
    shares: Floats = np.clip((sizes[:, None] - blocks.cumsum() + blocks) / (blocks + 1e-9), 0, 1)
    return shares.take(level, axis=1).reshape(len(sizes), *worths.shape)


def plan(worths: Floats, waiting: Floats, size: float) -> Floats:
    """[kinds, ages] like `kept`, but all that lies near the cut has the same share.

    Otherwise noise would rank kinds that are alike, and a real cache loses what it has invested when the order changes.
    """
    sizes = np.array([size])
    cut = worths[kept(worths, waiting, sizes)[0] < 1].max(initial=0)
    shares: Floats = kept(np.where((worths > cut / TIE) & (worths < cut * TIE), cut, worths), waiting, sizes)[0]
    return shares
