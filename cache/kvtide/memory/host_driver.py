"""Carrying out a host tier's output. The service, the library and the simulator differ only in how a job is run."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kvtide.core.host.tasks import Job, JobDone
from kvtide.core.host.tier import Connected, Disconnected, HostTier
from kvtide.core.pages.pool import Effect

log = logging.getLogger(__name__)

THREADS = 128  # for the jobs that have no lane. Each open connection to a peer takes one


class HostDriver:
    """`start` must run a job in the background, and later pass its JobDone, and any JobLate, to `receive`."""

    def __init__(
        self, tier: HostTier, apply: Callable[[list[Effect]], None], start: Callable[[Job[Any]], object]
    ) -> None:
        self.tier = tier
        self._apply = apply
        self._start = start
        self._senders: dict[int, Callable[[list[Any]], object]] = {}

    def connect(self, source: int, send: Callable[[list[Any]], object]) -> None:
        """Add a client, or COORDINATOR in place of any earlier one. `send` must not call `receive` itself."""
        self._senders[source] = send
        self.receive(source, [Connected()])

    def disconnect(self, client: int) -> None:
        self.receive(client, [Disconnected()])
        del self._senders[client]

    def receive(self, source: int, messages: Iterable[object]) -> None:
        for message in messages:
            self.tier.handle(source, message)
        output = self.tier.poll()
        self._apply(output.effects)
        for target, answers in output.messages.items():
            self._senders[target](answers)
        for job in output.jobs:
            self._start(job)
        for level, text in output.logs:
            getattr(log, level)(text)


class JobThreads:
    def __init__(self) -> None:
        self._lanes: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "kvtide-lane"))
        self._lanes[None] = ThreadPoolExecutor(THREADS, "kvtide-job")

    def submit(self, job: Job[Any]) -> Future[JobDone]:
        return self._lanes[job.lane].submit(_run, job)

    def close(self) -> None:
        """Wait for the jobs that are running in lanes, and drop those that have not begun."""
        for lane, threads in self._lanes.items():
            threads.shutdown(wait=lane is not None, cancel_futures=True)


def _run(job: Job[Any]) -> JobDone:
    if job.delay_s:
        time.sleep(job.delay_s)
    return job.run()
