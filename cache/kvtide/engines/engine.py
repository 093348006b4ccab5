"""The interface of a hosted engine."""

from typing import Protocol

from kvtide.core.batch import Batch, Sampled


class Engine(Protocol):
    """Runs batches over the pool that it was given."""

    def forward(self, batch: Batch) -> Sampled:
        """Write the KV of the batch's new tokens, and pick the next tokens.

        If it raises, it is called again with parts of the batch, and only a request that raises alone fails.
        """
