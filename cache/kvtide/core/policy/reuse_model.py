"""Estimates how soon each class of block is reused, and from that what a cache of a given size should keep."""

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints

# Ages are counted in requests, in buckets that grow by a quarter.
EDGES: Ints = np.unique(np.append(0, 1.25 ** np.arange(80)).astype(np.int64))
AGES = len(EDGES) - 1
LIMITS: list[int] = EDGES[1:-1].tolist()  # an age's bucket is how many of these it has reached
RUNNING_AGE = 0  # the bucket of the blocks whose request has not ended
FEATURE_PRIOR = 8.0  # reuses at which a feature's measured effect gets half of the weight
AGE_PRIOR = 8.0  # the same for a class's own pattern over the ages
BLUR = np.exp(-((np.subtract.outer(np.arange(AGES), np.arange(AGES)) / 3) ** 2))  # the weights of neighbouring ages
TIE = 1.3  # hit densities within this factor of a plan's threshold count as equal


def reuse_rates(reuses: Floats, exposure: Floats, blocks_per_reuse: float) -> Floats:
    """The hazard rate of reuse, by features and age. It is [*features, ages], like `reuses` and `exposure`.

    A prompt reuses many blocks at once, so the priors are scaled by `blocks_per_reuse`. A class with little data gets
    the rate of the classes that share its features.
    """
    features = tuple(range(reuses.ndim - 1))
    rate: Floats = reuses.sum(axis=features) / (exposure.sum(axis=features) + 1e-9) * np.ones_like(reuses)
    prior = FEATURE_PRIOR * blocks_per_reuse
    for feature in 2 * features:  # two passes of iterative proportional fitting
        others = tuple(set(range(reuses.ndim)) - {feature})
        expected = (rate * exposure).sum(axis=others, keepdims=True)
        rate *= (reuses.sum(axis=others, keepdims=True) + prior) / (expected + prior)
    prior = AGE_PRIOR * blocks_per_reuse
    rate *= (_blur(reuses) + prior) / (_blur(rate * exposure) + prior)
    return rate


def _blur(values: Floats) -> Floats:
    ages = values.shape[-1]
    blurred: Floats = values @ BLUR[:ages, :ages]
    return blurred


def hit_density(rates: Floats) -> Floats:
    """[classes, ages] expected hits for each unit of memory-time, if a block is kept for the best length of time.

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


def kept(density: Floats, waiting: Floats, sizes: Floats) -> Floats:
    """[sizes, classes, ages] the share of the waiting blocks that a cache of each size keeps, densest in hits first."""
    _, level = np.unique(-density.ravel(), return_inverse=True)
    blocks = np.bincount(level, waiting.ravel())
    shares: Floats = np.clip((sizes[:, None] - blocks.cumsum() + blocks) / (blocks + 1e-9), 0, 1)
    return shares.take(level, axis=1).reshape(len(sizes), *density.shape)


def plan(density: Floats, waiting: Floats, size: float) -> Floats:
    """[classes, ages] like `kept`, but all blocks whose hit density is near the threshold get the same share.

    Otherwise noise would reorder classes that are alike, and at each change a real cache evicts blocks that it kept.
    """
    sizes = np.array([size])
    cut = density[kept(density, waiting, sizes)[0] < 1].max(initial=0)
    shares: Floats = kept(np.where((density > cut / TIE) & (density < cut * TIE), cut, density), waiting, sizes)[0]
    return shares
