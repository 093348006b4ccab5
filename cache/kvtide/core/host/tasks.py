"""How the host tier waits for I/O without doing any: coroutines that it resumes itself, and jobs for its driver."""

from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from functools import partial
from types import coroutine
from typing import Any, Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Level = Literal["info", "warning", "error"]
Condition = Callable[[], object]
Task = Coroutine[Any, None, object]


@coroutine
def until(condition: Condition) -> Generator[Condition, None, None]:
    """Suspend the calling task until the condition is true. This is the only way in which a task waits."""
    while not condition():
        yield condition


@dataclass(eq=False)
class Job(Generic[T]):
    """A blocking call that the driver makes in the background, and answers with JobDone."""

    call: Callable[[], T]
    lane: object = None  # jobs with the same lane run one at a time, in order. Those with none run side by side
    timeout_s: float | None = None  # after which the driver sends JobLate. The call goes on
    delay_s: float = 0  # before the call
    late: bool = False
    done: bool = False
    value: T | Exception | None = None

    async def result(self) -> T:
        """Wait for what the call returns. Raises what it raises, or TimeoutError if it is late."""
        await until(lambda: self.done or self.late)
        if not self.done:
            raise TimeoutError(f"it has taken over {self.timeout_s:g} s")
        if isinstance(self.value, Exception):
            raise self.value
        return self.value  # type: ignore[return-value]

    def run(self) -> "JobDone":
        """Make the call. Only the driver does this."""
        try:
            return JobDone(self, self.call())
        except Exception as error:
            return JobDone(self, error)


class Timer(Job[None]):
    """A job that only waits for its `delay_s`, so a driver need not spend a thread on it."""


class JobDone(NamedTuple):
    job: Job[Any]
    value: object  # what the call has returned or raised


class JobLate(NamedTuple):
    job: Job[Any]


class OpenJobs:
    """Jobs that have been started and have not ended."""

    def __init__(self) -> None:
        self._jobs: list[Job[Any]] = []

    def __len__(self) -> int:
        return sum(1 for job in self._jobs if not job.done)

    @property
    def is_stuck(self) -> bool:
        """Whether one of them is past its timeout."""
        return any(job.late and not job.done for job in self._jobs)

    def add(self, job: Job[T]) -> Job[T]:
        self._jobs = [*(other for other in self._jobs if not other.done), job]
        return job


class Tasks:
    """Runs the host tier's coroutines, and collects the jobs and log lines that they produce."""

    def __init__(self) -> None:
        self._waiting: dict[Task, Condition] = {}
        self._jobs: list[Job[Any]] = []
        self._logs: list[tuple[Level, str]] = []

    def spawn(self, task: Task) -> None:
        """Run a task until it waits or ends."""
        try:
            self._waiting[task] = task.send(None)
        except StopIteration:
            self._waiting.pop(task, None)

    def submit(self, job: Job[T]) -> Job[T]:
        self._jobs.append(job)
        return job

    def timer(self, delay_s: float) -> Job[None]:
        return self.submit(Timer(lambda: None, delay_s=delay_s))

    async def call(self, call: Callable[..., T], *arguments: object) -> T:
        """Make a blocking call in the background, and wait for it with no deadline."""
        return await self.submit(Job(partial(call, *arguments))).result()

    def log(self, level: Level, text: str) -> None:
        self._logs.append((level, text))

    def run(self) -> tuple[list[Job[Any]], list[tuple[Level, str]]]:
        """Resume tasks, oldest first, until all of them wait. Returns the jobs and log lines since the last call."""
        while task := self._first_ready():
            self.spawn(task)
        jobs, self._jobs = self._jobs, []
        logs, self._logs = self._logs, []
        return jobs, logs

    def _first_ready(self) -> Task | None:
        for task, condition in self._waiting.items():
            if condition():
                return task
        return None
