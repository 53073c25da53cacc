"""The lines that close a run."""

from shlex import quote

from ..console import counted
from ..data.sources import SAMPLE_WARNING
from ..runs.state import state_of
from ..runs.stored import StoredRun


def summary(run: StoredRun) -> str:
    if not (r := state_of(run.path).result):
        return f"{run.path} is not finished. The same command again resumes it."
    validation = "" if r["val_accuracy"] is None else f", validation {r['val_accuracy']:.2%}"
    split = ""
    if "setup_seconds" in r:  # older results have neither this nor the total memory
        rest = r["train_seconds"] - r["setup_seconds"] - r["update_seconds"]
        split = f": set-up {r['setup_seconds']:.2f}, updates {r['update_seconds']:.2f}, "
        split += f"validation and saving {rest:.2f}"
    whose = "card" if r["device"] == "cuda" else "machine"
    total = f", of the {whose}'s {r['total_memory_bytes'] / 1e6:,.0f}" if "total_memory_bytes" in r else ""
    members = r.get("member_test_accuracies")
    lines = [
        f"accuracy   test {r['test_accuracy']:.2%} of {r['test_count']:,} images{validation}",
        members and f"members    {len(members)}, each alone: test {min(members):.2%} to {max(members):.2%}",
        f"time       {r['train_seconds']:.1f} seconds for {counted(r['epochs'], 'epoch')}, "
        f"{counted(r['updates'], 'update')}{split}",
        f"speed      {r['images_per_second']:,.0f} images/s on {r['device']}, {r['precision']}, {r['execution']}",
        f"memory     {r['peak_memory_bytes'] / 1e6:,.0f} MB at the peak{total}",
        f"run        {run.path}",
        f"curves     tensorboard --logdir {quote(str(run.path))}",
        r.get("stacked", 1) > 1
        and f"It trained in a stack of {r['stacked']}: the seconds are its share of the stack's.",
        r["fallback"],
        r.get("warning"),
        r["dataset"] == "sample" and SAMPLE_WARNING,
    ]
    return "\n".join(filter(None, lines))
