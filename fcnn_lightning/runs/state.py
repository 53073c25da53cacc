"""What state a run folder is in. The checkpoint is the truth.

Drive uploads files late and one by one, so after a disconnect any of them can be missing, empty or older than the rest.
"""

import csv
import io
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..data.sources import IN_MEMORY
from ..errors import InputError
from ..settings.yaml_files import flatten, read_yaml
from .folder import (
    CHECKPOINT,
    CONFIG,
    DATA_KEY,
    DIVERGED,
    EVENTS,
    MANIFEST,
    METRICS,
    RESULT,
    RUN_KEY,
    TEST_SET,
    Point,
    read_checkpoint,
    read_record,
)

RESULT_KEYS = ("dataset", "device", "precision", "execution", "epochs", "updates", "train_seconds", "test_accuracy")


@dataclass(frozen=True)
class State:
    kind: Literal["new", "unfinished", "diverged", "finished"] = "new"
    manifest: dict[str, Any] | None = None  # what run.json should hold
    checkpoint: dict[str, Any] | None = None  # with shapes in place of its tensors
    result: dict[str, Any] | None = None  # only that of the checkpoint's weights
    config: dict[str, Any] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # by file: what is wrong with it

    @property
    def identity(self) -> dict[str, Any] | None:
        return self.checkpoint[RUN_KEY]["identity"] if self.checkpoint else self.manifest and self.manifest["identity"]


def state_of(folder: Path) -> State:
    """Reads only. What a faulty file should hold is taken from the checkpoint."""
    manifest, result = read_record(folder / MANIFEST, "identity", "dataset"), read_record(folder / RESULT, *RESULT_KEYS)
    config, rows = read_config(folder / CONFIG), read_rows(folder / METRICS)
    if not has_content(folder / CHECKPOINT):
        if (
            result
            and result.get("weights_dropped")
            and manifest
            and config
            and any("test/acc" in r for r in rows or [])
        ):
            return State("finished", manifest, None, result, config, rows or [])  # by a sweep with `keep: best`
        kind: Any = "diverged" if (folder / DIVERGED).exists() else "unfinished" if manifest or result else "new"
        lost = {CHECKPOINT: "is missing or empty", RESULT: "has no weights to go with it"} if result else {}
        return State(kind, manifest, None, None, config or {}, rows or [], lost)

    checkpoint = read_checkpoint(folder / CHECKPOINT, tensors=False)
    record, faults = checkpoint[RUN_KEY], {}

    def fault(name: str, otherwise: str = f"does not match {CHECKPOINT}") -> None:
        path = next(folder.glob(f"{name}*"), folder / name) if name == EVENTS else folder / name
        faults[name] = "is missing" if not path.exists() else otherwise if has_content(path) else "is empty"

    if not (manifest and steady(manifest["identity"]) == steady(record["identity"])):
        manifest = {"identity": record["identity"], "dataset": checkpoint[DATA_KEY]["name"]}
        fault(MANIFEST)
    stored = settings_in(checkpoint)
    decisive = [key for key in stored if key.startswith("model.") or key in steady(record["identity"])]
    if not (
        config
        and all(config.get(key, stored[key]) == stored[key] for key in decisive if key not in ("model.fused", "net"))
    ):
        config = stored
        fault(CONFIG)
    belongs = record["finished"] and result and result["updates"] == checkpoint["global_step"]
    if not (belongs and result and result.get("checksum") == record.get("checksum")):
        if record["finished"] or (folder / RESULT).exists():
            fault(RESULT, f"is not the result of the weights in {CHECKPOINT}")
        result = None
    points = checkpoint["callbacks"]["Recorder"]["points"]
    is_whole = rows is not None and [row["time"] for row in rows[: len(points)]] == [point["time"] for point in points]
    if not (is_whole and (not result or any("test/acc" in row for row in rows or []))):
        rows = with_closing_points(points, result)
        fault(METRICS, f"is cut off or older than {CHECKPOINT}")
    if not has_whole_events(folder, finished=bool(result)):
        fault(EVENTS, f"is cut off or older than {CHECKPOINT}")
    if config.get("data.source") == IN_MEMORY and not read_test_set(folder, checkpoint[DATA_KEY]["fingerprint"]):
        fault(TEST_SET, f"is damaged, or holds other images than {CHECKPOINT} was made with")
    kind = "finished" if result else "diverged" if (folder / DIVERGED).exists() else "unfinished"
    return State(kind, manifest, checkpoint, result, config, rows or [], faults)


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def read_test_set(folder: Path, fingerprint: str) -> dict[str, np.ndarray] | None:
    """The arrays that a run on data from memory keeps, if they are whole and from the data with this fingerprint."""
    # A damaged file can fail in any way.
    with suppress(Exception), (folder / TEST_SET).open("rb") as file, np.load(file) as kept:
        if str(kept["of"]) == fingerprint:
            return {name: kept[name] for name in ("x", "y", "trained_on")}
    return None


def steady(identity: dict[str, Any]) -> dict[str, Any]:
    """Without the precision, which may change between sittings."""
    return {key: value for key, value in identity.items() if key != "trainer.precision"}


def settings_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """As much of config.yaml as a checkpoint knows."""
    identity = checkpoint.get(RUN_KEY, {}).get("identity", {})
    settings = {key: value for key, value in identity.items() if "." in key or key == "seed_everything"}
    settings["data.source"] = checkpoint[DATA_KEY]["name"]
    for section, key in (("model", "hyper_parameters"), ("data", "datamodule_hyper_parameters")):
        given = checkpoint.get(key, {}).items()
        settings |= {f"{section}.{k}": v for k, v in given if k not in ("image_shape", "num_classes", "seed")}
    return settings


def read_config(path: Path) -> dict[str, Any] | None:
    with suppress(InputError):
        config = flatten(read_yaml(path))
        return config if "trainer.max_epochs" in config else None  # which is in its last section
    return None


def read_rows(path: Path) -> list[Point] | None:
    with suppress(OSError, ValueError, TypeError, csv.Error):
        if (text := path.read_bytes().decode("utf-8-sig")).startswith("step,epoch,time,") and text.endswith("\n"):
            rows = [
                {tag: float(cell) for tag, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(text))
            ]
            return rows if all("time" in row for row in rows) else None
    return None


def with_closing_points(points: list[Point], result: dict[str, Any] | None) -> list[Point]:
    """The test set, and at times the validation rows, are scored after the last checkpoint."""
    if not result:
        return points
    end = {"step": result["updates"], "epoch": result["epochs"] - 1, "time": points[-1]["time"]}
    missed = result["val_accuracy"] is not None and not any("val/acc" in p and p["step"] == end["step"] for p in points)
    return [*points, *[end | {"val/acc": result["val_accuracy"]}] * missed, end | {"test/acc": result["test_accuracy"]}]


def has_whole_events(folder: Path, finished: bool) -> bool:
    """One file, which in a finished run ends with the whole record of the test accuracy."""
    files = list(folder.glob(f"{EVENTS}.*"))
    if len(files) != 1 or not finished:
        return len(files) == 1 and has_content(files[0])
    content, start, end = files[0].read_bytes(), 0, 0
    while end + 8 <= len(content):  # a record is its length, a checksum, the event and another checksum
        start, end = end, end + 16 + struct.unpack_from("<Q", content, end)[0]
    return end == len(content) and b"test/acc" in content[start:]
