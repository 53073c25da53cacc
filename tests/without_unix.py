"""Runs each of its arguments as a command, in an interpreter that lacks what Windows lacks."""

import importlib
import os
import pkgutil
import shlex
import signal
import sys

UNIX_MODULES = ("fcntl", "resource", "termios", "pwd", "grp")
UNIX_NAMES = {
    os: "fork setpgrp killpg getpgid pread pwrite sched_getaffinity getloadavg O_NOFOLLOW O_DIRECTORY",
    signal: "SIGALRM SIGHUP SIGPIPE ITIMER_REAL alarm setitimer pthread_sigmask sigpending sigwait",
}


def take_unix_away():
    # The libraries have ways of their own on Windows, but would not choose them here. So they go first.
    for library in ("psutil", "lightning", "torch._dynamo", "torchvision"):
        importlib.import_module(library)
    sys.modules.update(dict.fromkeys(UNIX_MODULES))
    for module, names in UNIX_NAMES.items():
        for name in names.split():
            if hasattr(module, name):
                delattr(module, name)


if __name__ == "__main__":
    take_unix_away()
    import fcnn_lightning

    for found in pkgutil.walk_packages(fcnn_lightning.__path__, "fcnn_lightning."):
        if not found.name.endswith(("__main__", "jax_peers")):
            importlib.import_module(found.name)
    for line in sys.argv[1:]:
        command, *sys.argv[1:] = shlex.split(line)
        module = importlib.import_module(f"fcnn_lightning.{command}")
        try:
            module.run_command(module.main)
        except SystemExit as end:
            if end.code:
                raise
