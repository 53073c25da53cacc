"""The files of a run folder, and the version of its format."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..storage import read_json, write_atomically

FORMAT = 1
MANIFEST = "run.json"
CONFIG = "config.yaml"
CHECKPOINT = "last.ckpt"
METRICS = "metrics.csv"
RESULT = "result.json"
DIVERGED = "diverged.txt"
RUN_KEY = "fcnn_lightning"  # a checkpoint's entry for the format, the settings and the position
DATA_KEY = "FashionMNISTDataModule"


def check_format(record: dict[str, Any], path: Path) -> None:
    found = record.get("format")
    if found != FORMAT:
        advice = "Upgrade fcnn_lightning." if isinstance(found, int) and found > FORMAT else "It may be damaged."
        raise InputError(f"{path} has the format {found!r}, and this release reads {FORMAT}. {advice}")


def read_record(path: Path, *keys: str) -> dict[str, Any]:
    record = read_json(path)
    check_format(record, path)
    if missing := [key for key in keys if key not in record]:
        raise InputError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return record


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(checkpoint, buffer)
    write_atomically(path, buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load tensors and primitives only, so that nothing that the file names is run."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not check the checksums
                raise ValueError(f"bad checksum in {member}")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        record = checkpoint.get(RUN_KEY)
    except Exception as error:  # a damaged file can fail in any way
        reason = "it holds more than tensors and plain values" if isinstance(error, pickle.UnpicklingError) else error
        raise InputError(
            f"the checkpoint {path} is damaged ({reason}). It is left as it is: "
            "put a good copy in its place, or move it away to train from the start."
        ) from error
    if not isinstance(record, dict):
        raise InputError(f"{path} holds weights only, or was not written by fcnn_lightning.fit or train()")
    check_format(record, path)
    return checkpoint
