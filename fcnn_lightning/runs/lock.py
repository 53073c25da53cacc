"""One writer a folder, also on file systems whose locks are missing or do not reach other machines.

The kernel's lock is used where there is one. Besides, the owner signs the lock file every second, with its host, its
process id and a counter. An owner on another machine, or on a file system without locks, is taken for dead once the
counter stands still.

filelock's SoftFileLease does not do this job: it can only take over from a dead owner by an atomic exchange of two
names, and on a file system that lacks one, such as NFS, the folder stays locked for good.
"""

import errno
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ..errors import FolderBusy
from ..storage import writing

LOCK = ".lock"
BEAT_SECONDS = 1.0
SILENT_SECONDS = 8.0
SIGNATURE_BYTES = 512
# Windows lacks O_NOFOLLOW, and only Windows has O_BINARY.
OPEN_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
_held: set[Path] = set()  # POSIX locks do not keep a process from itself


def take_kernel_lock(descriptor: int, busy: FolderBusy) -> bool:
    """Whether the lock was taken. False means that there are no locks here; if another has it, `busy` is raised."""
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(descriptor, SIGNATURE_BYTES, os.SEEK_SET)  # past the signature, as locked bytes cannot be read
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
    except ImportError:
        return False
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise busy from None
        return False
    return True


def read_signature(descriptor: int) -> list[str]:
    """Host, process id and counter, unless the file is new or garbled."""
    os.lseek(descriptor, 0, os.SEEK_SET)
    return os.read(descriptor, SIGNATURE_BYTES).decode(errors="replace").split()


def write_signature(descriptor: int, owner: str, counter: int) -> None:
    os.lseek(descriptor, 0, os.SEEK_SET)
    os.write(descriptor, f"{owner} {counter}".encode().ljust(SIGNATURE_BYTES))


def owner_is_alive(descriptor: int, has_kernel_lock: bool) -> bool:
    signature = read_signature(descriptor)
    if len(signature) != 3 or not signature[1].isdecimal():
        return False
    host, process_id, _ = signature
    if host == socket.gethostname() and (has_kernel_lock or int(process_id) not in psutil.pids()):
        return False
    deadline = time.monotonic() + SILENT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if read_signature(descriptor) != signature:
            return True
    return False


def is_still_at(path: Path, descriptor: int) -> bool:
    """The last owner may have deleted the file after we opened it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def heartbeat(descriptor: int, owner: str) -> Iterator[None]:
    done = threading.Event()

    def keep_signing() -> None:
        for counter in itertools.count(1):
            if done.wait(BEAT_SECONDS):
                return
            with suppress(OSError):
                write_signature(descriptor, owner, counter)

    thread = threading.Thread(target=keep_signing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def release(path: Path, descriptor: int) -> None:
    """Delete the file before closing it, or it might already be the next owner's.

    Windows deletes no file that anyone has open. There the opposite order is both needed and safe.
    """
    _held.discard(path)
    try:
        path.unlink()
    except OSError:
        os.close(descriptor)
        with suppress(OSError):
            path.unlink()
    else:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder.resolve() / LOCK
    busy = FolderBusy(f"{folder} is in use by another process. Wait for it, or choose another folder.")
    if path in _held:
        raise busy
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, OPEN_FLAGS, 0o666)
    owner = f"{socket.gethostname()} {os.getpid()}"

    with ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        has_kernel_lock = take_kernel_lock(descriptor, busy)
        if owner_is_alive(descriptor, has_kernel_lock):
            raise busy
        with writing(path):
            write_signature(descriptor, owner, 0)
        if not has_kernel_lock:
            time.sleep(BEAT_SECONDS / 2)  # of two that start at once, the last to sign wins
        if read_signature(descriptor)[:2] != owner.split() or not is_still_at(path, descriptor):
            raise busy
        on_failure.pop_all()

    _held.add(path)
    try:
        with heartbeat(descriptor, owner):
            yield
    finally:
        release(path, descriptor)
