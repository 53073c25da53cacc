"""A time limit that reaches even code which never calls torch."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

REPEAT_SECONDS = 2


@contextmanager
def alarm(seconds: float, ring: Callable[[], None]) -> Iterator[None]:
    """Call `ring` in the main thread after `seconds`. It should raise, and rings again in case the code swallows that.

    Only a signal wakes code that sleeps. Windows has no SIGALRM, so there the alarm shares the signal of Ctrl-C.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signum = getattr(signal, "SIGALRM", signal.SIGINT)
    before = signal.getsignal(signum)
    due, done = threading.Event(), threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if due.is_set():
            due.clear()
            if not done.is_set():
                ring()
        elif callable(before):  # a real Ctrl-C
            before(number, frame)

    def count_down() -> None:
        wait = seconds
        while not done.wait(wait):
            due.set()
            if sys.platform == "win32":  # where os.kill would end the process
                signal.raise_signal(signum)
            else:
                os.kill(os.getpid(), signum)
            wait = REPEAT_SECONDS

    signal.signal(signum, handle)
    timer = threading.Thread(target=count_down, daemon=True)
    timer.start()
    try:
        yield
    finally:
        done.set()
        timer.join()
        signal.signal(signum, before)
