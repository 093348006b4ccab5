"""How long answers really are, where `max_new_tokens` is only a cap."""

import numpy as np

from kvtide.core.pages.arrays import Floats, Ints

# An answer's length is measured as a share of its cap, in bins that are fine at both ends.
EDGES: Floats = np.concatenate([[0], np.geomspace(2**-14, 2**-4, 21), np.linspace(2**-4, 1, 16)[1:-1], [0.999]])
CLASSES = 32  # caps within a factor of two are learned together
PRIOR_ANSWERS = 2.0  # the weight of the first guess, which is that all shares are equally likely
MEMORY_ANSWERS = 2000  # older answers fade at this scale
CLASS_GAP = 1e4  # more than any class's cumulative hazard
GOLDEN = 0.6180339887498949


class OutputLengths:
    """A life table for each class of cap. Sequences that are still running count as having lasted so far."""

    def __init__(self) -> None:
        self._ended = np.zeros((CLASSES, len(EDGES)))  # by bin; the last one is for answers that reached their cap
        self._prior = np.diff(EDGES) / (1 - EDGES[:-1])
        # Every class's curve lies on one axis, so that one interpolation serves a whole batch.
        self._shares = (2 * np.arange(CLASSES)[:, None] + np.append(EDGES, 1)).ravel()
        self._hazard = np.zeros((CLASSES, len(EDGES) + 1))
        self._stale = set(range(CLASSES))
        self.refit(np.zeros(0, np.int64), np.ones(0, np.int64))

    def record(self, generated: int, cap: int) -> None:
        kind = int(_class_of(np.array(cap)))
        self._ended[kind] *= 1 - 1 / MEMORY_ANSWERS
        self._ended[kind, EDGES.searchsorted(generated / cap, "right") - 1] += 1
        self._stale.add(kind)

    def refit(self, generated: Ints, caps: Ints) -> None:
        """Bring the table up to date, given the sequences that are running now."""
        kinds, bins = _class_of(caps), EDGES.searchsorted(generated / caps, "right") - 1
        for kind in self._stale | set(kinds.tolist()):
            ended, running = self._ended[kind], np.bincount(bins[kinds == kind], minlength=len(EDGES))
            exposed = (ended + running)[::-1].cumsum()[::-1] - running / 2
            risk = (ended[:-1] + PRIOR_ANSWERS * self._prior) / (exposed[:-1] + PRIOR_ANSWERS)
            curve = np.concatenate([[0], -np.log1p(-risk).cumsum(), [CLASS_GAP / 2]])
            self._hazard[kind] = kind * CLASS_GAP + curve
        self._stale.clear()

    def predict(self, generated: Ints, left: Ints, tickets: Ints) -> Ints:
        """A plausible number of further tokens for each sequence.

        Each ticket stands for one quantile, and they are spread evenly, so a batch gets the right mix of lengths.
        """
        caps = generated + left
        origins, hazard = 2 * _class_of(caps), self._hazard.ravel()
        luck = -np.log1p(-((tickets & 0xFFFFF) * GOLDEN % 1))
        so_far = np.interp(origins + np.minimum(generated / caps, EDGES[-1]), self._shares, hazard)
        shares = np.interp(so_far + luck, hazard, self._shares) - origins
        totals = np.where(shares >= EDGES[-1], caps, (shares * caps).astype(np.int64))
        return np.clip(totals - generated, 1, left)


def _class_of(caps: Ints) -> Ints:
    return np.minimum(np.log2(caps).astype(np.int64), CLASSES - 1)
