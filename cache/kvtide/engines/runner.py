"""Carrying out a rank's decisions, the same way in the service and in the simulator."""

from collections.abc import Callable

from kvtide.core.batch import Batch
from kvtide.core.ledger import Effect
from kvtide.core.rank import Rank
from kvtide.transfer.mover import Mover


class Runner:
    """Joins a rank's core to a mover, and to `apply`, which edits the pool. The caller runs the batches."""

    def __init__(self, rank: Rank, apply: Callable[[Effect], None], mover: Mover | None) -> None:
        self.rank, self.mover = rank, mover
        self._apply = apply

    def plan(self, now_s: float) -> Batch | None:
        """Take in finished copies, decide the next step, and start what goes with it."""
        transfers = self.rank.transfers
        overdue = transfers.tick(now_s)
        if self.mover:
            for report in self.mover.poll():
                transfers.copy_done(*report)
        for copy_id in overdue:
            if not (self.mover and self.mover.busy(copy_id)):
                transfers.copy_done(copy_id, ok=False)
        batch = self.rank.schedule()
        for effect in self.rank.ledger.take_effects():
            self._apply(effect)
        while self.mover and transfers.copies:
            self.mover.submit(transfers.copies.pop(0))
        return batch
