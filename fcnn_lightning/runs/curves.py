"""A run's curves, as metrics.csv and as TensorBoard events."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from ..storage import write_atomically, writing
from .folder import METRICS

TAGS = ("train/loss", "train/acc", "lr", "speed/images_per_s", "val/loss", "val/acc", "test/acc")
COLUMNS = ("step", "epoch", "time", *TAGS)
EVENTS = "events.out.tfevents"
Point = dict[str, float]


class CurveFiles:
    """Starts both files anew from the points that a checkpoint holds, so a resumed run neither doubles nor drops one.

    Events are written without SummaryWriter, whose thread hides a full disk and whose import pulls in TensorFlow
    wherever that is installed, as on Colab.
    """

    def __init__(self, folder: Path, points: Sequence[Point], settings: Mapping[str, Any]) -> None:
        self.table, self.events = folder / METRICS, folder / f"{EVENTS}.{time.time_ns()}"
        outdated = list(folder.glob(f"{EVENTS}.*"))
        opening = [Event(wall_time=time.time(), file_version="brain.Event:2"), hparams_event(settings)]
        write_atomically(self.table, ",".join(COLUMNS) + "\n" + as_csv(points))
        write_atomically(self.events, as_records([*opening, *map(scalar_event, points)]))
        for path in outdated:
            path.unlink()

    def append(self, points: Sequence[Point]) -> None:
        for path, content in (
            (self.table, as_csv(points).encode()),
            (self.events, as_records(map(scalar_event, points))),
        ):
            with writing(path), path.open("ab") as file:
                file.write(content)


def as_csv(points: Sequence[Point]) -> str:
    text = io.StringIO()
    csv.DictWriter(text, COLUMNS, lineterminator="\n").writerows(points)
    return text.getvalue()


def as_records(events: Any) -> bytes:
    writer = RecordWriter(content := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


def scalar_event(point: Point) -> Event:
    values = [Summary.Value(tag=tag, simple_value=point[tag]) for tag in TAGS if tag in point]
    return Event(wall_time=point["time"], step=int(point["step"]), summary=Summary(value=values))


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
