"""What can go wrong, and the checks that raise it."""

import math
import reprlib
import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Explained(Exception):
    """An error whose message says all there is to say."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(Explained, ValueError):
    """Bad input. The message says what was found, where, and what to do."""


class FolderBusy(InputError):
    """Another process is writing to the folder."""


class RunFailed(Explained, RuntimeError):
    """The input was fine, but the work could not be finished."""


class Diverged(RunFailed):
    """The loss or the weights are no longer finite."""


class OutOfMemory(RunFailed):
    """On the card or on the host."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the state was saved."""

    _render_traceback_ = Explained._render_traceback_

    def __init__(self, message: str, signum: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signum = signum


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around the user's own code, which can fail in any way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}. {type(error).__name__}: {error}") from error


def check_range(name: str, value: float, low: float, high: float = math.inf, *, below: bool = False) -> None:
    """Refuse a setting outside [low, high], or outside [low, high) with `below`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
    if not (is_number and low <= value and (value < high if below else value <= high)):
        limit = "" if high == math.inf else f" and {'below' if below else 'at most'} {high:,}"
        raise InputError(f"{name} is {reprlib.repr(value)}; it must be a number of at least {low}{limit}")
