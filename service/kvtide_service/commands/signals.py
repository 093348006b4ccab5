"""The signals that stop a server."""

import asyncio
import signal


def stop_signals() -> list[signal.Signals]:
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    return signals


def cancel_on_signals() -> None:
    """Have Ctrl-C, SIGTERM and SIGHUP cancel the current task."""
    task = asyncio.current_task()
    assert task

    def stop(number: int) -> None:
        """A terminal that closes may send SIGHUP twice, which is no order to stop at once."""
        if number != signal.SIGHUP or not task.cancelling():
            task.cancel()

    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
