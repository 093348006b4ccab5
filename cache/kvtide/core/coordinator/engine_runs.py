"""What engines behind a connector have done with the requests of each lease, by which a lease is explained."""

from dataclasses import dataclass

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.connector import Load


@dataclass(slots=True, eq=False)
class EngineRun:
    """Its times are those at which the engine's reports arrived. Of several sequences, the first to start is shown."""

    tag: int
    sequences: int
    started_s: float | None = None
    first_token_s: float | None = None
    prompt_tokens: int = 0
    device_tokens: int = 0
    host_tokens: int = 0
    store_tokens: int = 0
    missed: dict[str, int] | None = None
    finished: int = 0  # of its sequences
    generated: int = 0  # by those


class EngineRuns:
    """A report may come after its lease has ended, so a run is kept from `expect` until `forget`."""

    def __init__(self) -> None:
        self._by_tag: dict[int, EngineRun] = {}
        self._prefilling: dict[EngineRun, int] = {}  # with the rank

    def expect(self, lease: RequestState) -> EngineRun:
        run = self._by_tag[lease.lease_tag] = EngineRun(lease.lease_tag, lease.sequences)
        return run

    def forget(self, run: EngineRun) -> None:
        self._prefilling.pop(run, None)
        if self._by_tag.get(run.tag) is run:  # a request that is tried again has a second lease with the same tag
            del self._by_tag[run.tag]

    def started(self, entry: RequestState, rank: int, now_s: float) -> None:
        run = self._by_tag.get(entry.lease_tag)
        if run and run.started_s is None:
            run.started_s = now_s
            run.prompt_tokens = len(entry.request.tokens)
            run.device_tokens = entry.hit.device_tokens
            run.host_tokens = entry.hit.host_tokens
            run.store_tokens = entry.hit.store_tokens
            run.missed = entry.hit.missed
            self._prefilling[run] = rank

    def reported(self, load: Load, rank: int, now_s: float) -> None:
        """Note the first tokens. A request that is not in the report has ended, and is taken to have had one."""
        if runs := [run for run, its_rank in self._prefilling.items() if its_rank == rank]:
            tags = load.lease_tags
            without_token = set(tags.tolist()).difference(tags[load.generated > 0].tolist())
            for run in runs:
                if run.tag not in without_token:
                    run.first_token_s = now_s
                    del self._prefilling[run]

    def finished(self, entry: RequestState, generated: int) -> None:
        if run := self._by_tag.get(entry.lease_tag):
            run.finished += 1
            run.generated += generated
