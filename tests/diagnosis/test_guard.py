"""No file that was there before a diagnosis is changed by it, whether or not any training is seen."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import save as imported_long_ago

from fcnn_lightning import diagnose_call

from ..commands import python
from .scripts import Loop

PRECIOUS = "trained for a week"


def by_renaming(path):
    torch.save({}, "new.tmp")
    os.replace("new.tmp", path)


def in_a_thread(path):
    (thread := threading.Thread(target=torch.save, args=({}, path))).start()
    thread.join()


def by_renaming_a_link(path):
    os.symlink("nowhere", "link.pt")
    os.replace("link.pt", path)


def through_a_link(path):
    os.symlink(path, "link.pt")
    torch.save({}, "link.pt")


def with_open(mode):
    def write(path):
        with open(path, mode) as file:
            file.write(b"x" if "b" in mode else "x")

    return write


WRITES = {
    "torch.save": lambda path: torch.save({}, path),
    "imported name": lambda path: imported_long_ago({}, f=Path(path).absolute()),
    "jit": lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path),
    **{f"open {mode}": with_open(mode) for mode in ("w", "wb", "a", "r+b")},
    "os.open": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)),
    "pathlib": lambda path: Path(path).write_text("x"),
    "numpy": lambda path: np.savetxt(path, [1]),
    "copy": lambda path: shutil.copyfile(__file__, path),
    "rename onto": by_renaming,
    "rename away": lambda path: os.rename(path, "old.pt"),
    "remove": lambda path: Path(path).unlink(),
    "rmtree": lambda path: (shutil.rmtree("kept"), os.mkdir("kept")),
    "rename its folder": lambda path: (os.rename("kept", "earlier"), os.mkdir("kept"), torch.save({}, path)),
    "move its folder": lambda path: shutil.move("kept", "earlier"),
    "rename a link onto": by_renaming_a_link,
    "thread": in_a_thread,
    "link": through_a_link,
}


@pytest.fixture
def model():
    Path("kept").mkdir()
    Path("kept/model.pt").write_text(PRECIOUS)
    return Path("kept/model.pt")


@pytest.mark.parametrize("how", WRITES)
def test_a_script_without_any_update_cannot_change_a_file(how, model):
    diagnosis = diagnose_call(lambda: WRITES[how](str(model)))
    assert model.read_text() == PRECIOUS
    assert diagnosis.measurements.crash is None and "That was prevented" in str(diagnosis).replace("\n", " ")
    Path("link.pt").unlink(missing_ok=True)
    WRITES[how](str(model))  # without the guard, it does
    assert not model.exists() or model.read_bytes() != PRECIOUS.encode()


def test_a_script_that_rewrites_its_log_is_diagnosed_and_reads_back_what_it_wrote(model):
    def script():
        model.write_text("new")
        with model.open("a") as log:
            log.write(" log")
        read.append(model.read_text())
        Loop()()

    read = []
    assert diagnose_call(script, updates=10).measurements.updates == 10
    assert (read, model.read_text()) == (["new log"], PRECIOUS)


@pytest.mark.parametrize("updates", [5, 100])
def test_a_half_trained_model_is_not_left_behind_but_a_download_is(updates):
    def script():
        Path("data.bin").write_text("downloaded")
        os.mkdir("models")
        try:
            Loop()(updates)
        finally:
            torch.save({}, "models/model.pt")
            was_saved.append(Path("models/model.pt").exists())

    was_saved = []
    assert diagnose_call(script, updates=10).measurements.updates == min(updates, 10)
    assert was_saved == [True] and os.listdir() == ["data.bin"]


def test_a_renamed_folder_can_be_read_under_its_new_name_until_the_diagnosis_ends(model):
    def script():
        os.rename("kept", "earlier")
        read.append(Path("earlier/model.pt").read_text())

    read = []
    diagnose_call(script)
    assert read == [PRECIOUS] and os.listdir() == ["kept"]


@pytest.mark.parametrize("replaces", [False, True])
def test_a_link_to_the_latest_model_leads_to_it_again(replaces, model):
    def script():
        Loop()(3)
        torch.save({}, "new.pt")
        if replaces:
            os.symlink("new.pt", "link.tmp")
            os.replace("link.tmp", "latest.pt")
        else:
            os.remove("latest.pt")
            os.symlink("new.pt", "latest.pt")

    os.symlink(model, "latest.pt")
    assert diagnose_call(script).measurements.crash is None
    assert Path("latest.pt").read_text() == PRECIOUS and sorted(os.listdir()) == ["kept", "latest.pt"]


def test_a_timer_does_not_outlive_the_guard(model):
    timer = threading.Timer(600, lambda: model.write_text("x"))
    timer.daemon = True
    diagnose_call(timer.start)
    assert timer.finished.is_set()


def test_a_thread_does_not_outlive_the_guard(model):
    def keep_saving():
        while True:
            model.write_text("x")
            time.sleep(0.01)

    thread = threading.Thread(target=keep_saving, daemon=True)
    diagnose_call(thread.start)
    assert not thread.is_alive() and model.read_text() == PRECIOUS


SPAWNED_WITHOUT_UNIX = """
import multiprocessing, signal, sys, time
import psutil, torch, torchvision  # these choose by the real system what to import
sys.modules["fcntl"] = sys.modules["resource"] = None
for name in ("SIGALRM", "alarm", "setitimer"):
    delattr(signal, name)
multiprocessing.set_start_method("spawn")
from fcnn_lightning import diagnose_call
from fcnn_lightning.diagnosis import probes, stand_in
assert "stopped after 0.2 seconds" in str(diagnose_call(lambda: time.sleep(600), seconds=0.1, timeout=0.1))
stand_in.SECONDS, probes.ROUNDS, sys.argv = 0.003, 1, ["diagnose", "--json", "out.json", "--updates", "8", "script.py"]
from fcnn_lightning.diagnose import main
probes.MAX_WORKERS = 1
sys.exit(main())
"""
OWN_DATASET = """
import atexit, torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, row):
        open("kept/model.pt", "w").close()
        return torch.randn(4)

if __name__ == "__main__":
    atexit.register(torch.save, {}, "kept/model.pt")
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(Noisy(), 4):
        net(x).mean().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_as_on_windows_with_spawned_workers_and_without_sigalrm_fcntl_and_resource(model):
    Path("script.py").write_text(OWN_DATASET)
    done = python("-c", SPAWNED_WITHOUT_UNIX)
    assert done.returncode == 0, done.stderr
    m = json.loads(Path("out.json").read_text())["measurements"]
    assert (m["updates"], m["skipped"], list(m["loader_rates"])) == (8, [], ["0", "1"])
    assert model.read_text() == PRECIOUS
