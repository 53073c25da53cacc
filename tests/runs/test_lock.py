import errno
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

from fcnn_lightning import InputError
from fcnn_lightning.runs import lock

from ..commands import forks, wait_for

HOST = socket.gethostname()


def without_locks():
    function = "msvcrt.locking" if sys.platform == "win32" else "fcntl.lockf"
    return patch(function, side_effect=OSError(errno.ENOLCK, "No locks available"))


def hold(folder, has_locks):
    with ExitStack() as stack:
        if not has_locks:
            stack.enter_context(without_locks())
        stack.enter_context(lock.locked(folder))
        (folder / "held").touch()
        time.sleep(100)


@pytest.mark.slow
@pytest.mark.parametrize("has_locks", [True, False])
def test_a_live_owner_keeps_others_out_and_a_dead_one_does_not(has_locks, tmp_path):
    (owner := forks.Process(target=hold, args=(tmp_path, has_locks), daemon=True)).start()
    wait_for((tmp_path / "held").exists)
    with ExitStack() as stack:
        if not has_locks:
            stack.enter_context(without_locks())
        with pytest.raises(InputError, match="in use"), lock.locked(tmp_path):
            pass
        owner.kill()
        owner.join()
        with lock.locked(tmp_path):
            assert str(os.getpid()) in (tmp_path / ".lock").read_text()
    assert not (tmp_path / ".lock").exists()


@pytest.mark.parametrize("owner", ["another-machine 1 7", f"{HOST} 1 7", f"{HOST} {2**70} 7", "garbage"])
def test_a_silent_owner_is_replaced_even_if_its_pid_is_in_use(owner, monkeypatch):
    monkeypatch.setattr(lock, "SILENT_SECONDS", 0.3)
    Path(".lock").write_text(owner)
    with without_locks(), lock.locked(Path()):
        assert Path(".lock").read_text().split()[1] == str(os.getpid())
