"""What the engine tells vLLM's model runner at each step, and what the runner returns."""

from typing import NamedTuple

from kvtide.core.batch import Logprobs, Sampling


class NewRequest(NamedTuple):
    """A request that the runner does not know. It replaces any earlier one of the same name."""

    name: str
    tokens: list[int]  # the prompt and all that has been generated
    computed: int
    blocks: list[int]
    sampling: Sampling


class Step(NamedTuple):
    counts: dict[str, int]  # the new tokens of each request
    total: int
    new: list[NewRequest]
    # The requests that the runner knows, in four lists of one length.
    names: list[str]
    computed: list[int]
    generated: list[int]  # since each was new to the runner
    blocks: list[tuple[list[int]] | None]  # to append to each one's table
    replaced: list[int]  # indices into those lists: these requests' `blocks` are their whole table


class StepResult(NamedTuple):
    names: list[str]  # in the runner's own order, which the next two fields follow
    tokens: list[list[int]]  # none in mid-prompt, and otherwise one
    logprobs: Logprobs | None
