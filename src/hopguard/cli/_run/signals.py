"""Standing between a command and whoever started us: its signals, and how it ends."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Callable

# The signals that servers act on. gunicorn uses all of them.
_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH")
_PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PAUSE = 0.2  # seconds between two looks at `give_up`
_GRACE = 10  # seconds that a command has to stop


def wait_for(child: subprocess.Popen[bytes], give_up: Callable[[], bool]) -> int:
    """Pass signals on until the child ends, and return its status. Stop it if ``give_up()``.

    Ctrl-C isn't passed on: the terminal sends it to the child too, and a second one would make a
    server quit at once.
    """
    wait = _waiter_that_knows_senders if hasattr(signal, "sigtimedwait") else _waiter_that_guesses
    pause = wait(child)
    while child.poll() is None:
        if give_up():  # or a server would keep restarting workers that refuse to run
            child.terminate()
            try:
                child.wait(_GRACE)
            except subprocess.TimeoutExpired:
                child.kill()
        pause()
    return child.returncode


def _waiter_that_knows_senders(child: subprocess.Popen[bytes]) -> Callable[[], None]:
    wanted = [*_PASSED_ON, signal.SIGCHLD]
    for number in _PASSED_ON:  # in case another thread receives the signal
        signal.signal(number, lambda number, _: child.send_signal(number))
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)

    def pause() -> None:
        if (sent := signal.sigtimedwait(wanted, _PAUSE)) and sent.si_signo != signal.SIGCHLD:
            by_a_process = sent.si_code <= 0
            # Only a session's leader gets a hangup.
            if by_a_process or sent.si_signo == signal.SIGHUP:
                child.send_signal(sent.si_signo)

    return pause


def _waiter_that_guesses(child: subprocess.Popen[bytes]) -> Callable[[], None]:
    """For macOS and Windows, which don't say who sent a signal."""

    def pass_on(number: int, _: object) -> None:
        typed = signal.Signals(number).name in ("SIGINT", "SIGQUIT", "SIGWINCH") and os.isatty(0)
        if not typed:
            child.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    return lambda: time.sleep(_PAUSE / 10)


def end_like(status: int) -> int:
    """Die of the signal that the child died of, or else return its exit status."""
    if status >= 0:
        return status
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os.kill(os.getpid(), -status)
    return 128 - status  # reached as a container's first process, which survives the signal
