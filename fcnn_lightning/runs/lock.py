"""One writer a folder, also on file systems whose locks are missing or do not reach other machines.

The kernel's lock is used where there is one. Besides, the owner writes who it is and a counter into the lock file
every second: an owner on another machine, or on a file system without locks, is dead once the counter stands still.

filelock's SoftFileLease does not do this job: it can only take over from a dead owner by an atomic exchange of two
names, and on a file system that lacks one, such as NFS, the folder stays locked for good.
"""

import errno
import fcntl
import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FolderBusy
from ..storage import writing

LOCK = ".lock"
BEAT_SECONDS = 1.0
SILENT_SECONDS = 8.0
_held: set[Path] = set()  # POSIX locks do not keep a process from itself


def take_kernel_lock(descriptor: int, busy: FolderBusy) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise busy from None
        return False
    return True


def read_owner(descriptor: int) -> list[str]:
    return os.pread(descriptor, 512, 0).decode(errors="replace").split()


def owner_is_alive(descriptor: int, kernel_lock: bool) -> bool:
    owner = read_owner(descriptor)
    if len(owner) != 3 or not owner[1].isdecimal():
        return False
    if owner[0] == socket.gethostname():
        if kernel_lock:
            return False
        try:
            os.kill(int(owner[1]), 0)
        except ProcessLookupError:
            return False
        except (PermissionError, OverflowError):
            pass
    deadline = time.monotonic() + SILENT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if read_owner(descriptor) != owner:
            return True
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder.resolve() / LOCK
    busy = FolderBusy(f"{folder} is in use by another process. Wait for it, or choose another folder.")
    if path in _held:
        raise busy
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    me, counter, done = f"{socket.gethostname()} {os.getpid()}", itertools.count(), threading.Event()

    def sign() -> None:
        os.pwrite(descriptor, f"{me} {next(counter)}".ljust(512).encode(), 0)

    def keep_signing() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):
                sign()

    try:
        kernel_lock = take_kernel_lock(descriptor, busy)
        if owner_is_alive(descriptor, kernel_lock):
            raise busy
        with writing(path):
            sign()
        time.sleep(0 if kernel_lock else BEAT_SECONDS / 2)  # of two that start at once, the last to sign wins
        if (
            read_owner(descriptor)[:2] != me.split()
            or not path.exists()
            or path.stat().st_ino != os.fstat(descriptor).st_ino
        ):
            raise busy
        _held.add(path)
        (heart := threading.Thread(target=keep_signing, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            heart.join()
            _held.discard(path)
            with suppress(OSError):
                path.unlink()
    finally:
        os.close(descriptor)
