"""The signals that stop a server, and the one that reloads its files."""

import asyncio
import os
import signal

from kvtide_service.settings.reload import Reloaded

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def cancel_on_signals() -> None:
    """Have Ctrl-C and SIGTERM cancel the current task."""
    task = asyncio.current_task()
    assert task
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def reload_on_sighup() -> None:
    """Have SIGHUP reload the files. If it means that the terminal has closed, it stops the process like SIGTERM."""
    loop = asyncio.get_running_loop()
    stops_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as under nohup

    def on_sighup(*_: object) -> None:
        nonlocal stops_with_terminal
        has_terminal = _has_terminal()  # first, since another SIGHUP may interrupt the call
        if stops_with_terminal and not has_terminal and not loop.is_closed():
            stops_with_terminal = False  # a terminal may send SIGHUP twice, which is no order to stop at once
            # uvloop would act twice on a signal that is raised while it handles another.
            loop.call_soon_threadsafe(os.kill, os.getpid(), signal.SIGTERM)
        else:
            Reloaded.demands += 1

    signal.signal(signal.SIGHUP, on_sighup)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
