"""A run's curves, as metrics.csv and as TensorBoard events."""

import io
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalar
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from ..console import csv_text, spreadsheet_text
from ..storage import write_atomically, writing
from .folder import EVENTS, METRICS, OTHER_EVENTS, Point, record_ends

NOT_CURVES = ("step", "epoch", "time", "train/images", "val/part")
COLUMNS = (
    *("step", "epoch", "time", "train/loss", "train/acc", "lr", "speed/images_per_s", "val/loss", "val/acc"),
    *("test/acc", "system/memory_mb", "system/gflops", "test/loss", "train/images", "val/part"),
)
# TensorBoard opens only the first two groups of the alphabet, so these curves get a second name that comes first.
IN_VIEW = {
    "train/acc": "accuracy/train",
    "val/acc": "accuracy/validation",
    "train/loss": "loss/train",
    "val/loss": "loss/validation",
}


class CurveFiles:
    """Starts both files anew from the points that a checkpoint holds, so a resumed run neither doubles nor drops one.

    Events are written without SummaryWriter, whose thread hides a full disk and whose import pulls in TensorFlow
    wherever that is installed, as on Colab.
    """

    def __init__(
        self, folder: Path, points: Sequence[Point], settings: Mapping[str, Any], other_bytes: int | None = None
    ) -> None:
        """Of the other events, the first `other_bytes` are kept: those from before the checkpoint. None keeps all."""
        self.others = folder / OTHER_EVENTS
        others = whole_records(self.others.read_bytes()[:other_bytes]) if self.others.exists() else b""
        if self.others.exists():
            write_atomically(self.others, others)
        self.other_bytes = len(others)
        self.table, self.events = folder / METRICS, folder / f"{EVENTS}.{time.time_ns()}"
        self.columns, self.written = dict.fromkeys(COLUMNS), len(points)
        outdated = list(folder.glob(f"{EVENTS}.*"))
        opening = [Event(wall_time=time.time(), file_version="brain.Event:2"), hparams_event(settings), layout_event()]
        self.write_table(points)
        write_atomically(self.events, as_records(opening) + others + as_records(map(scalar_event, points)))
        for path in outdated:
            with writing(path):
                path.unlink()

    def write_table(self, points: Sequence[Point]) -> None:
        self.columns |= dict.fromkeys(tag for point in points for tag in point)
        write_atomically(self.table, csv_text([map(spreadsheet_text, self.columns)]) + self.as_rows(points))

    def as_rows(self, points: Sequence[Point]) -> str:
        return csv_text([point.get(tag) for tag in self.columns] for point in points)

    def update(self, points: Sequence[Point]) -> None:
        """Add the points that are not written yet."""
        new, self.written = points[self.written :], len(points)
        if any(point.keys() - self.columns.keys() for point in new):
            self.write_table(points)
        else:
            append(self.table, self.as_rows(new).encode())
        append(self.events, as_records(map(scalar_event, new)))

    def add_other_events(self, events: Iterable[Event]) -> int:
        """Those that are no points of the curves. Returns the size of all such events so far."""
        records = as_records(events)
        append(self.others, records)
        append(self.events, records)
        self.other_bytes += len(records)
        return self.other_bytes


def append(path: Path, content: bytes) -> None:
    if content:
        with writing(path), path.open("ab") as file:
            file.write(content)


def whole_records(content: bytes) -> bytes:
    """Without a last one that was cut off."""
    return content[: max(end for end in record_ends(content) if end <= len(content))]


def as_records(events: Iterable[Event]) -> bytes:
    writer = RecordWriter(content := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


def scalar_event(point: Point) -> Event:
    tagged = {tag: value for tag, value in point.items() if tag not in NOT_CURVES}
    tagged |= {IN_VIEW[tag]: value for tag, value in point.items() if tag in IN_VIEW}
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged.items()]
    return Event(wall_time=point["time"], step=int(point["step"]), summary=Summary(value=values))


def layout_event() -> Event:
    """The Custom Scalars tab: training and validation in one chart."""
    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[f"train/{tag}", f"val/{tag}"]))
        for title, tag in (("loss", "loss"), ("accuracy", "acc"))
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="training and validation", chart=charts)])
    tensor, about = make_tensor_proto(layout.SerializeToString()), custom_scalar.create_summary_metadata()
    value = Summary.Value(tag=custom_scalar.CONFIG_SUMMARY_TAG, metadata=about, tensor=tensor)
    return Event(wall_time=time.time(), summary=Summary(value=[value]))


def hparams_event(settings: Mapping[str, Any]) -> Event:
    """Only the run's own values: TensorBoard then builds the HParams table from all runs and their real metrics."""
    start = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for name, value in settings.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            start.hparams[name].number_value = value
        else:
            start.hparams[name].string_value = ascii(value).strip("'")
    about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=start))
    value = Summary.Value(tag=metadata.SESSION_START_INFO_TAG, metadata=about, tensor=metadata.NULL_TENSOR)
    return Event(wall_time=time.time(), summary=Summary(value=[value]))
