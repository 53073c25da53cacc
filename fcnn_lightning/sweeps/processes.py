"""Extra processes for a sweep on a CPU. Like torchrun's ranks, they share out the trials by taking their locks.

They only help. The sweep's own process goes through every trial too, so it trains whatever they leave, and it is the
one that shows an error.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from ..console import notice
from ..errors import InputError
from ..settings.identity import own_code_of
from ..training.run_folder import RunFolder

ON_ITS_OWN = "The sweep goes on without it; `processes: 1` in the sweep file avoids this."


class ExtraProcess:
    """Its input brings it work. When that pipe closes, as it does if we are killed, it saves and ends."""

    def __init__(self, import_path: Sequence[str], threads: int) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_path), "OMP_NUM_THREADS": str(threads)}
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "fcnn_lightning.sweeps.extra_process"]
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self.errors, env=environment)
        self.sender = ThreadPoolExecutor(1)  # so that we need not wait while it starts

    def send(self, work: bytes) -> None:
        self.sender.submit(self.write, work)

    def write(self, work: bytes) -> None:
        pickle.dump(work, self.process.stdin)
        self.process.stdin.flush()

    def ask_to_stop(self) -> None:
        self.sender.shutdown(cancel_futures=True)
        with suppress(OSError):  # it has ended already
            self.process.stdin.close()

    def wait(self) -> str | None:
        """Returns its error, if it ended with one."""
        status = self.process.wait()
        with self.errors:
            self.errors.seek(0)
            lines = self.errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if status == 1 and lines else None


class ExtraProcesses:
    def __init__(self) -> None:
        self.running: list[ExtraProcess] = []

    def give(self, stacks: list[list[RunFolder]], count: int, threads: int) -> None:
        """Have `count` processes work through these stacks."""
        if count < 1:
            return
        try:
            work = cloudpickle.dumps((stacks, threads))  # which can also send a class that a notebook has defined
        except Exception as error:  # the user's objects can fail in any way
            notice(f"Your code cannot be sent to another process: {error}. {ON_ITS_OWN}")
            return
        if len(self.running) < count:
            notice(f"Training in {count + 1} processes.")
        while len(self.running) < count:
            self.running.append(ExtraProcess(import_path(stacks), threads))
        for process in self.running[:count]:
            process.send(work)

    def stop(self) -> None:
        """Returns when each has saved what it was training."""
        running, self.running = self.running, []
        for process in running:
            process.ask_to_stop()
        for error in {process.wait() for process in running} - {None}:
            notice(f"An extra process failed: {error}. {ON_ITS_OWN}")


def check_for_edits(run_folder: RunFolder) -> None:
    """An extra process imports the user's files anew, and they may have been edited since the sweep's own did.

    What a notebook or a script has defined is not imported but sent, and so is the very code that the sweep has.
    """
    settings = run_folder.settings
    now = own_code_of(settings, run_folder.images)
    for key, given in (("net code", settings.net), ("module code", settings.module), ("callback code", None)):
        was_sent = given is not None and not is_imported(given)
        if not was_sent and now.get(key) != run_folder.identity.get(key):
            raise InputError(f"the {key} has been edited since it was imported")


def is_imported(given: Any) -> bool:
    """Whether a class, a function or an instance's class is found by its name in a file."""
    named = given if hasattr(given, "__qualname__") else type(given)
    is_local = "<" in named.__qualname__ or named.__module__ == "__main__"
    return not is_local and not isinstance(given, partial)


def import_path(stacks: list[list[RunFolder]]) -> list[str]:
    """Ours, and the folders of the files that `file:Name` has imported."""
    own_code = [given for stack in stacks for given in (stack[0].settings.net, stack[0].settings.module) if given]
    modules = [sys.modules.get(getattr(given, "__module__", "")) for given in own_code]
    files = {file for module in modules if (file := getattr(module, "__file__", None))}
    return [*sys.path, *(str(Path(file).parent) for file in sorted(files))]
