"""Reading and writing the store's epochs for the coordinator, off its event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from kvtide.core.coordinator.store_epochs import StoreEpochs
from kvtide.errors import InputError
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.epoch_log import EpochLog
from kvtide_service.coordinator.runtime import Runtime

T = TypeVar("T")
EVERY_S = 2.0  # between syncs, or a quarter of --store-sync-s if that is less
LATE_S = 8.0  # a sync that takes longer counts as failed, within the time for which Invalidate waits


@asynccontextmanager
async def syncing(runtime: Runtime) -> AsyncIterator[None]:
    """Keep the service's epochs in step with its store's, if it has one. It is entered after the first attempt."""
    if not (runtime.core.store and runtime.settings.store):
        yield
        return
    bucket = ObjectStore(runtime.settings.store)
    try:
        bucket.make_folder()
    except OSError as error:
        raise InputError(f"cannot use --store {runtime.settings.store}: {error.strerror}.") from None
    tried = asyncio.Event()

    def after_attempt() -> None:
        tried.set()
        runtime.poll_soon()

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            runtime.error = error
        tried.set()

    task = asyncio.create_task(_keep_in_step(runtime.core.store.epochs, EpochLog(bucket), after_attempt))
    task.add_done_callback(ended)
    try:
        await tried.wait()
        yield
    finally:
        task.cancel()


async def _keep_in_step(epochs: StoreEpochs, log: EpochLog, after_attempt: Callable[[], None]) -> None:
    woken = asyncio.Event()
    epochs.wake = woken.set
    while True:
        woken.clear()
        proposal, began_s = epochs.proposal(), time.monotonic()
        sync = asyncio.wrap_future(_in_thread(lambda: log.sync(proposal)))  # noqa: B023
        while not (await asyncio.wait([sync], timeout=LATE_S))[0]:
            epochs.failed(f"it has not answered for {LATE_S:g} s", time.monotonic())
            after_attempt()
        try:
            epochs.synced(proposal, sync.result(), began_s, time.monotonic())
        except OSError as error:
            epochs.failed(error.strerror or str(error), time.monotonic())
        after_attempt()
        with suppress(TimeoutError):
            await asyncio.wait_for(woken.wait(), min(EVERY_S, epochs.sync_s / 4))


def _in_thread(call: Callable[[], T]) -> Future[T]:
    """The process would wait for a pool's thread at its exit, and a call to a lost file system may never return."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="kvtide-store-epochs", daemon=True).start()
    return future
