"""Tracks how much of a cache is of no use to an eviction policy, such as the pages of running requests."""

SMOOTHING = 0.25  # the weight of the latest period


class Occupancy:
    """Moving averages of the mean and of the peak of each period, in blocks."""

    def __init__(self) -> None:
        self.mean = 0.0
        self.peak = 0.0
        # Of the current period.
        self._samples = 0
        self._sum = 0
        self._most = 0

    def record(self, blocks: int) -> None:
        self._samples += 1
        self._sum += blocks
        self._most = max(self._most, blocks)

    def end_period(self) -> None:
        if self._samples:
            self.mean += SMOOTHING * (self._sum / self._samples - self.mean)
            self.peak += SMOOTHING * (self._most - self.peak)
            self._samples = self._sum = self._most = 0
