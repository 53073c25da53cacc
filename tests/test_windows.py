"""What differs on Windows, as far as it can be acted out on any system."""

import errno
import json
import os
import shlex
import signal
import sys
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from fcnn_lightning import InputError, RunFailed, storage
from fcnn_lightning.console import shell_quoted
from fcnn_lightning.data import loader
from fcnn_lightning.data.sources import load_source
from fcnn_lightning.runs.lock import locked

from .commands import python
from .data.writers import png, put
from .recipes import ROOT, SMALL, flags

IN_USE = PermissionError(errno.EACCES, "Access is denied")


@pytest.mark.slow
def test_the_commands_work_without_unix_and_with_a_code_page(sample):
    put("靴.png", png(sample.test.images[0].numpy()))
    put("grid.yaml", json.dumps({"base": "cpu", "set": SMALL, "grid": {"model.momentum": [0.5, 0.9]}}))
    fit = shlex.join(["fit", "--run_dir=実験", "--data.resident=false", "--data.num_workers=0", *flags(SMALL)])
    commands = [fit, fit, "evaluate 実験", "predict 実験 靴.png", "report 実験", "sweep --config grid.yaml"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = python(ROOT / "tests" / "without_unix.py", *commands, env=environment, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("実験/result.json").read_bytes())["test_accuracy"] > 0.5
    assert "is finished" in done.stderr and "\\u9774.png," in done.stdout
    assert len(list(Path("sweeps").rglob("result.json"))) >= 2 and not list(Path().rglob(".lock"))


def test_a_loaders_worker_ignores_ctrl_c_where_it_cannot_leave_the_process_group(monkeypatch):
    monkeypatch.setattr(loader, "HAS_PROCESS_GROUPS", False)
    before = signal.getsignal(signal.SIGINT)
    try:
        loader.shelter_worker(0)
        assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_file_that_is_open_for_a_moment_is_replaced_afterwards():
    def replace(source, target):
        if refusals:
            raise refusals.pop()
        real_replace(source, target)

    refusals, real_replace = [IN_USE, IN_USE], os.replace
    with patch.object(os, "replace", replace):
        storage.write_atomically(put("result.json", "old"), "new")
    assert Path("result.json").read_text() == "new"


def test_a_file_that_stays_open_is_kept_and_the_cure_is_named(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_SECONDS", (0, 0))
    with patch.object(os, "replace", side_effect=IN_USE), pytest.raises(RunFailed, match=r"metrics\.csv.*Close any"):
        storage.write_atomically(put("metrics.csv", "old"), "new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_name_that_the_system_refuses_is_bad_input():
    with pytest.raises(InputError, match=r"Choose (another path|a shorter one)"):
        storage.write_atomically(Path("x" * 300), "text")


def test_a_path_that_is_too_long_for_windows_is_named_as_the_cause():
    with pytest.raises(InputError, match="too long"), storage.writing(Path("run", "x" * 200, "y" * 60)):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")


def test_the_lock_file_is_deleted_where_an_open_file_cannot_be():
    def unlink(path):
        if not close.called:
            raise IN_USE
        os.unlink(path)

    with patch.object(os, "close", wraps=os.close) as close, patch.object(Path, "unlink", unlink), locked(Path("run")):
        assert Path("run/.lock").exists()
    assert close.call_count == 1 and not Path("run/.lock").exists()


@pytest.mark.parametrize(
    ("system", "path", "word"),
    [
        ("win32", r"runs\cpu-1a2b", r"runs\cpu-1a2b"),
        ("win32", r"C:\My runs\a&b", r'"C:\My runs\a&b"'),
        ("linux", "my runs/$a", "'my runs/$a'"),
    ],
)
def test_a_path_is_quoted_for_the_systems_shell(system, path, word):
    with patch.object(sys, "platform", system):
        assert shell_quoted(path) == word


def test_a_zip_with_backslashes_keeps_its_folders_and_their_letter_case(sample):
    images = sample.train.images[:8].numpy()
    with zipfile.ZipFile("letters.zip", "w") as archive:
        archive.writestr("train\\", b"")
        for n, image in enumerate(images):
            archive.writestr(f"{'train' if n < 6 else 'test'}\\{'Aa'[n % 2]}\\{n}.png", png(image))
    found = load_source("letters.zip")
    assert found.class_names == ("A", "a") and found.test.labels.tolist() == [0, 1]
    assert np.array_equal(found.test.images, images[6:])
