"""How long answers really are, where `max_new_tokens` is only a cap."""

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints

# An answer's length is measured as a share of its cap, in bins that are fine at both ends.
EDGES: Floats = np.concatenate([[0], np.geomspace(2**-14, 2**-4, 21), np.linspace(2**-4, 1, 16)[1:-1], [0.999]])
CLASSES = 32  # caps within a factor of two are learned together
PRIOR_ANSWERS = 2.0  # the weight of the first guess, which is that all shares are equally likely
MEMORY_ANSWERS = 2000  # older answers fade at this scale
MOST_RECORDED = 256
CLASS_GAP = 1e4  # more than any class's cumulative hazard
GOLDEN = 0.6180339887498949


class OutputLengths:
    """A histogram of past answer lengths for each class of cap. A running sequence counts as at least that long."""

    def __init__(self) -> None:
        self._ended = np.zeros((CLASSES, len(EDGES)))  # by bin; the last one is for answers that reached their cap
        self._prior = np.diff(EDGES) / (1 - EDGES[:-1])
        # Every class's curve lies on one axis, so that one interpolation serves a whole batch.
        self._shares = (2 * np.arange(CLASSES)[:, None] + np.append(EDGES, 1)).ravel()
        self._hazard = np.zeros((CLASSES, len(EDGES) + 1))
        self._stale = set(range(CLASSES))
        self._recorded: list[tuple[int, int]] = []  # answers that are not in `_ended` yet: (generated, cap)
        self.refit(np.zeros(0, np.int64), np.ones(0, np.int64))

    def record(self, generated: int, cap: int) -> None:
        """Note a finished answer. Answers are counted in batches, since numpy is slow on one value."""
        self._recorded.append((generated, cap))
        if len(self._recorded) == MOST_RECORDED:
            self._count_recorded()

    def refit(self, generated: Ints, caps: Ints) -> None:
        """Bring the table up to date, given the sequences that are running now."""
        if self._recorded:
            self._count_recorded()
        kinds = _class_of(caps)
        bins = _bin_of(generated, caps)
        for kind in self._stale | set(kinds.tolist()):
            ended = self._ended[kind]
            running = np.bincount(bins[kinds == kind], minlength=len(EDGES))
            exposed = (ended + running)[::-1].cumsum()[::-1] - running / 2
            risk = (ended[:-1] + PRIOR_ANSWERS * self._prior) / (exposed[:-1] + PRIOR_ANSWERS)
            curve = np.concatenate([[0], -np.log1p(-risk).cumsum(), [CLASS_GAP / 2]])
            self._hazard[kind] = kind * CLASS_GAP + curve
        self._stale.clear()

    def predict(self, generated: Ints, left: Ints, tickets: Ints) -> Ints:
        """Return a plausible number of further tokens for each sequence.

        Each ticket stands for one quantile, and they are spread evenly, so a batch gets the right mix of lengths.
        """
        caps = generated + left
        origins = 2 * _class_of(caps)
        hazard = self._hazard.ravel()
        drawn = -np.log1p(-((tickets & 0xFFFFF) * GOLDEN % 1))
        so_far = np.interp(origins + np.minimum(generated / caps, EDGES[-1]), self._shares, hazard)
        shares = np.interp(so_far + drawn, hazard, self._shares) - origins
        totals = np.where(shares >= EDGES[-1], caps, (shares * caps).astype(np.int64))
        return np.clip(totals - generated, 1, left)

    def _count_recorded(self) -> None:
        generated, caps = np.array(self._recorded).T
        self._recorded.clear()
        kinds = _class_of(caps)
        bins = _bin_of(generated, caps)
        for kind in set(kinds.tolist()):
            own = bins[kinds == kind]
            weights = (1 - 1 / MEMORY_ANSWERS) ** np.arange(len(own), -1, -1)  # of the old counts, then of each answer
            self._ended[kind] = self._ended[kind] * weights[0] + np.bincount(own, weights[1:], len(EDGES))
            self._stale.add(kind)


def _bin_of(generated: Ints, caps: Ints) -> Ints:
    return EDGES.searchsorted(generated / caps, "right") - 1


def _class_of(caps: Ints) -> Ints:
    return np.minimum(np.log2(caps).astype(np.int64), CLASSES - 1)
