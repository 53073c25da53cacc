"""When to stop in good order: on a signal, or at the end of a time budget."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = 1  # in place of a signal's number


class Paused(Exception):
    """Leaves Trainer.fit once the state is saved. `should_stop` would validate and end the epoch first."""

    def __init__(self, reason: int) -> None:
        self.reason = reason


class Stopping:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline  # on the monotonic clock
        self.signal = 0

    def reason(self, advanced: bool) -> int:
        """0 to go on. Time runs out only after some work, so that every launch gets further."""
        return self.signal or OUT_OF_TIME * (advanced and time.monotonic() >= self.deadline)

    def listen(self) -> None:
        """Only note Ctrl-C and SIGTERM. Lightning would exit in the middle of an update, and save nothing."""
        handle(dict.fromkeys(SIGNALS, lambda number, frame: setattr(self, "signal", number)))

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in SIGNALS}
        self.listen()
        try:
            yield
        finally:
            handle(before)


def handle(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
