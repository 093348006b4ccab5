"""The interface of a hosted engine."""

from typing import Protocol

from kvtide.core.batch import Batch, Sampled


class Engine(Protocol):
    """Runs batches over the pool that it was given."""

    def forward(self, batch: Batch) -> Sampled:
        """Write the KV of the batch's new tokens, and pick the next tokens.

        If it raises, it is called again with parts of the batch, and only a request that raises alone fails. So it
        must be safe to repeat for the same tokens.

        With recurrent state, a step starts from the page of the token before its first, and writes the state after its
        last token into that token's page. The blocks in between have no page in that group. A step that raises may
        have overwritten the state, so its requests go back to their last snapshot, and run one at a time for a while.
        """
