"""From measurements to ranked findings. Nothing here touches torch, so GPU cases can be tested anywhere."""

from dataclasses import dataclass
from typing import Literal

from .measurements import Measurements

Severity = Literal["major", "minor", "note"]
DATA_MINOR, DATA_MAJOR = 0.15, 0.35  # shares of an update spent waiting


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str  # the evidence
    change: str
    line: str | None = None
    cost: float | None = None  # the share of the time that the change would save; None if not measured
    speedup: float | None = None


def small_batch(m: Measurements) -> Finding | None:
    if not (m.best_batch and m.best_batch_rate):
        return None
    # Beside a DataLoader, the rest of the loop runs once an update. Without one, it may be making every image.
    other = m.phases["other"] / m.images_per_update * (1 if m.workers is None else m.batch_size / m.best_batch)
    speedup = 1 / (1 / m.best_batch_rate + other) / m.rate
    if speedup < 1.4:
        return None
    # Throughput nearly always rises with the batch. Past these sizes that is a trade against accuracy, not a fault.
    is_small = m.batch_size < (256 if m.device.startswith("cuda") else 64)
    rates = ", ".join(f"{size}: {rate:,.0f}" for size, rate in m.model_rates.items())
    return Finding(
        "small-batch",
        "major" if is_small and speedup >= 2 else "minor",
        f"At batch size {m.batch_size}, the fixed cost of each update dominates. At {m.best_batch}, where the gains "
        f"flatten, the script should run about {speedup:.1f} times as fast. "
        f"Images/s of the model alone, by batch size: {rates}.",
        f"Use a batch size of {m.best_batch}, and raise the learning rate with it, as there will be fewer updates.",
        m.lines.get("loader") or m.lines.get("forward"),
        1 - 1 / speedup,
        speedup,
    )


def data_bound(m: Measurements) -> Finding | None:
    if m.workers is None or not m.phases or (waiting := m.share("data")) < DATA_MINOR:
        return None
    message = f"The loop waits for its DataLoader ({m.workers} workers) for {waiting:.0%} of the time."
    changes = []
    if m.loader_rates:
        rates = ", ".join(f"{count}: {rate:,.0f}" for count, rate in m.loader_rates.items())
        message += f" Images/s of the loader alone, by worker count: {rates}."
        best = max(m.loader_rates, key=m.loader_rates.__getitem__)
        if m.loader_rates[best] > 1.2 * m.loader_rates.get(m.workers, 0):
            changes.append(f"Set num_workers={best}" + (" and persistent_workers=True." if best else "."))
    if m.resident_rate:
        message += f" Tensors kept on the device would give {m.resident_rate:,.0f}."
        changes.append("The set fits in memory: transform it once, keep it on the device, and index batches from it.")
    change = (
        " ".join(changes) or "Make each item cheaper: do the fixed transforms once, and the others on whole batches."
    )
    severity: Severity = "major" if waiting >= DATA_MAJOR else "minor"
    return Finding("data-bound", severity, message, change, m.lines.get("loader"), waiting, 1 / max(1 - waiting, 0.001))


def host_sync(m: Measurements) -> Finding | None:
    if not m.phases or m.host_reads < 0.5:
        return None
    message = f"A tensor is read back to Python {m.host_reads:.1f} time(s) an update (.item(), .cpu() or a print). "
    change = "Add up loss.detach() in a tensor, and read it once an epoch."
    if not m.device.startswith("cuda"):
        message += "That costs nothing on a CPU; on a GPU each read makes Python wait for the device."
        return Finding("host-sync", "note", message, change, m.lines.get("host-read"))
    # Without the reads, host and device would overlap: the shorter of their two times is what is lost.
    blocked = m.host_read_seconds / m.update_seconds
    cost = max(0.0, min(blocked, 1 - blocked))
    message += f"Python waits there for {blocked:.0%} of the time, and cannot queue the next update meanwhile."
    return Finding("host-sync", "major" if cost >= 0.3 else "minor", message, change, m.lines.get("host-read"), cost)


def device(m: Measurements) -> Finding | None:
    crash = (m.crash or "").lower()
    differ = m.input_device not in (None, m.device)
    if "same device" in crash or (differ and ("device" in crash or "should be the same" in crash)):
        where = (
            f"the model is on {m.device} but its input is on {m.input_device}"
            if differ
            else "its tensors are on different devices"
        )
        stage = " in evaluation" if m.crash_in_evaluation else ""
        change = "Move every batch, images and labels, with .to(device), in the evaluation loop as in training."
        return Finding("device", "major", f"The script crashed{stage} because {where}.", change, m.crash_line)
    if m.gpu and m.device == "cpu" and m.updates:
        change = 'Call model.to("cuda") before making the optimizer, and move each batch there too.'
        return Finding(
            "device",
            "major",
            f"This machine has a GPU ({m.gpu}), but the model is on the CPU.",
            change,
            m.lines.get("forward"),
        )
    return None


def optimizer(m: Measurements) -> Finding | None:
    if not m.plain_sgd:
        return None
    message = "SGD without momentum usually needs more epochs for the same accuracy. This is a hint, not measured."
    return Finding("optimizer", "note", message, "Pass momentum=0.9.", m.lines.get("optimizer"))


def precision(m: Measurements) -> Finding | None:
    if not m.phases:
        return None
    if m.dtype == "bfloat16" and not m.native_bf16:
        message, change, other = "This device only emulates bf16.", "Train in fp32 on this device.", "fp32"
    elif m.device.startswith("cuda") and m.tensor_cores and m.dtype == "float32" and not m.tf32:
        message, other = "Matrix products run in fp32 without TF32, which leaves the tensor cores idle.", "bf16"
        change = 'Call torch.set_float32_matmul_precision("high"), or use torch.autocast with bfloat16.'
    else:
        return None
    if not (m.other_precision_rate and m.batch_size in m.model_rates):
        return Finding("precision", "note", f"{message} The cost was not measured.", change, m.lines.get("forward"))
    gain = m.other_precision_rate / m.model_rates[m.batch_size]
    cost = max(0.0, 1 - 1 / gain) * m.share("forward", "backward", "optimizer")
    message += f" In {other}, a copy of the model ran {gain:.1f} times as fast."
    severity: Severity = "major" if cost >= 0.5 else "minor" if cost >= 0.1 else "note"
    return Finding("precision", severity, message, change, m.lines.get("forward"), cost, 1 / (1 - cost))


def findings_of(m: Measurements) -> list[Finding]:
    """The wrong device first, as it voids all else; then by measured cost; then the hints."""
    found = [
        finding for rule in (device, small_batch, data_bound, host_sync, precision, optimizer) if (finding := rule(m))
    ]
    return sorted(found, key=lambda finding: (finding.id != "device", finding.cost is None, -(finding.cost or 0)))
