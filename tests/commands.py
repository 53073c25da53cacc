"""Running the commands: in this process, in a new interpreter, or in a process that starts at once."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import BytesIO, TextIOWrapper
from unittest.mock import patch

import pytest

forks = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
forks.set_forkserver_preload(["fcnn_lightning.training.launch", __name__])


def call(name, *arguments):
    """Returns the exit status, stdout and stderr. A traceback would fail the test."""
    out, err = (TextIOWrapper(BytesIO(), "utf-8", newline="\n", write_through=True) for _ in range(2))
    argv = [name, *map(str, arguments)]
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as end:
        runpy.run_module(f"fcnn_lightning.{name}", run_name="__main__")
    return end.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )


def torchrun(*arguments):
    layout = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *layout, *arguments)


def call_in_own_group(folder, name, arguments, environment):
    os.environ.update(environment)
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)  # or loader workers would outlive a kill
    os.chdir(folder)
    warnings.simplefilter("ignore")
    sys.exit(call(name, *arguments)[0])


def start_fit(arguments, environment=(), name="fit"):
    process = forks.Process(target=call_in_own_group, args=(os.getcwd(), name, arguments, environment))
    process.start()
    return process


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
