"""From measurements to ranked findings. Nothing here touches torch, so GPU cases can be tested anywhere."""

from dataclasses import dataclass, replace
from typing import Literal

from .edits import after_pasting, made_resident, source_of, with_argument
from .measurements import Measurements

Severity = Literal["major", "minor", "note"]
MINOR, MAJOR = 0.15, 0.35  # shares of the time that a change would save
MOVE = "images, labels = images.to(device), labels.to(device)"


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str  # the evidence
    change: str
    line: str | None = None
    cost: float | None = None  # the share of the time that the change would save; None if not measured
    speedup: float | None = None
    code: str | None = None  # the lines to change, as they should read


def measured(m: Measurements, id: str, message: str, change: str, line: str | None, code: str, gain: float) -> Finding:
    cost = max(0.0, 1 - 1 / gain)
    severity: Severity = "major" if cost >= MAJOR else "minor" if cost >= MINOR else "note"
    return Finding(id, severity, message, change, line, cost, gain if cost >= MINOR else None, code)


def small_batch(m: Measurements) -> Finding | None:
    if not m.best_batch or (gain := m.gains.get("small-batch", 0)) < 1.4:
        return None
    rates = ", ".join(f"{size}: {rate:,.0f}" for size, rate in m.model_rates.items())
    message = (
        f"At batch size {m.batch_size}, the fixed cost of each update dominates. The gains flatten at {m.best_batch}. "
        f"Images/s of the model alone, by batch size: {rates}."
    )
    change, code = f"Use a batch size of {m.best_batch}.", [with_argument(m, "loader", "batch_size", m.best_batch)]
    if m.lr:
        rate, rule = scaled_rate(m, m.best_batch / m.batch_size)
        change += f" There will be fewer updates, so try the rate {rate:.2g} in place of {m.lr:.2g} ({rule}), "
        change += "and halve it if the loss jumps."
        code.append(with_rate(m, rate))
    line = m.lines.get("loader") or m.lines.get("forward")
    finding = measured(m, "small-batch", message, change, line, "\n".join(code), gain)
    # Throughput nearly always rises with the batch. Past these sizes that is a trade against accuracy, not a fault.
    is_small = m.batch_size < (256 if m.device.startswith("cuda") else 64)
    return replace(finding, severity="major" if is_small and gain >= 2 else "minor")


def with_rate(m: Measurements, rate: float) -> str:
    if m.groups > 1:
        return f"# and make each parameter group's rate {rate / m.lr:.2g} times what it was at first"
    return with_argument(m, "optimizer", "lr", f"{rate:.2g}")


def scaled_rate(m: Measurements, times: float) -> tuple[float, str]:
    is_sgd = m.optimizer == "SGD"
    rate, cap = (m.lr * times, min(0.2, 1 - m.momentum)) if is_sgd else (m.lr * times**0.5, 0.003)
    rule = "in step with the batch" if is_sgd else "with the root of the batch size"
    return (rate, rule) if rate <= cap else (max(cap, m.lr), f"{rule}, up to what is usually stable")


def data_bound(m: Measurements) -> Finding | None:
    if m.workers is None or not m.phases:
        return None
    waiting, line = m.share("data"), m.lines.get("loader")
    gain = m.gains.get("data-bound")
    if (1 - 1 / gain if gain else waiting) < MINOR:
        return None
    message = f"The loop waits for its DataLoader ({m.workers} workers) for {waiting:.0%} of the time."
    if gain and m.workers and m.workers + 1 >= m.cores and waiting < 0.8 * (1 - 1 / gain):
        message += f" It costs more than that: the workers take this machine's {m.cores} cores away from the model."
    if gain and m.resident_rate:
        change = "Read the set once, which takes about one epoch of loading, and keep it on the device."
        return measured(m, "data-bound", message, change, line, made_resident(m), gain)
    message += f" It cannot be made resident: {m.not_resident}." if m.not_resident else ""
    if gain:
        code = with_argument(m, "loader", "num_workers", m.best_workers)
        change = f"Use {m.best_workers} worker(s)" + (", and persistent_workers=True." if m.best_workers else ".")
        return measured(m, "data-bound", message, change, line, code, gain)
    change = "Make each item cheaper: do the fixed transforms once, and the others on whole batches."
    code = "loader = resident(loader_with_only_the_fixed_transforms)\nfor x, y in loader:\n    x = augment(x)"
    return Finding("data-bound", "major" if waiting >= MAJOR else "minor", message, change, line, waiting, None, code)


def trainer(m: Measurements) -> Finding | None:
    if not m.phases or (share := m.share("trainer", "logging")) < MINOR:
        return None
    logging = m.share("logging")
    message = (
        f"Lightning's own work takes {1000 * share * m.update_seconds:.2f} ms an update, {share:.0%} of the time, "
        "whatever the batch size."
    )
    if logging < MINOR:
        change = "Make fewer, larger updates, so that the Trainer's cost is shared by more images."
        larger = with_argument(m, "loader", "batch_size", m.best_batch or 4 * m.batch_size)
        return Finding("trainer", "minor", message, change, m.lines.get("trainer"), share, None, larger)
    message += f" {logging:.0%} is self.log and the progress bar, which reads back what prog_bar=True gives it."
    code = [f"if self.global_step % 50 == 0:\n    {source_of(m.lines['log'])}"] if "log" in m.lines else []
    code.append("Trainer(..., enable_progress_bar=False)")
    line, change = m.lines.get("log") or m.lines.get("trainer"), "Log less often, and turn the progress bar off."
    return measured(m, "trainer", message, change, line, "\n".join(code), 1 / (1 - logging))


def loop(m: Measurements, least: float = MAJOR) -> Finding | None:
    reads = m.host_read_seconds / m.update_seconds if m.phases and m.device != "cpu" else 0
    if not m.phases or (share := max(0, m.share("other", "transfer") - reads)) < least:
        return None
    message = f"{share:.0%} of the time goes outside the model and the loader, most of all to the line below."
    change = "Do it once before the loop, on whole batches at a time, or only now and then."
    line = m.lines.get("loop")
    return Finding("loop", "minor", message, change, line, share, None, now_and_then(line))


def now_and_then(line: str | None) -> str:
    guard = "if (passes := passes + 1) % 100 == 0:  # if it is only for watching"
    return f"passes = 0  # before the loop\n{guard}\n    {source_of(line or '...')}"


def fused(m: Measurements) -> Finding | None:
    if (gain := m.gains.get("fused", 1)) < 1 / (1 - MINOR):
        return None
    message = f"{m.optimizer} takes {m.share('optimizer'):.0%} of the time, in several passes over each weight."
    code = with_argument(m, "optimizer", "fused", True)
    return measured(m, "fused", message, "Let it make one pass.", m.lines.get("optimizer"), code, gain)


def host_sync(m: Measurements) -> Finding | None:
    if not m.phases or m.host_reads < 0.5:
        return None
    message = f"A tensor is read back to Python {m.host_reads:.1f} time(s) an update (.item(), .cpu() or a print). "
    change, line = "Add it up in a tensor, and read that once an epoch.", m.lines.get("host-read")
    if line and ".item()" in line and ("+=" in line or ".append(" in line):
        code = source_of(line).replace(".item()", ".detach()")
    else:
        change, code = "Read it only now and then.", now_and_then(line)
    if not m.device.startswith("cuda"):
        message += "That costs nothing on a CPU; on a GPU each read makes Python wait for the device."
        return Finding("host-sync", "note", message, change, line, code=code)
    message += f"Python waits there for {m.host_read_seconds / m.update_seconds:.0%} of the time."
    return measured(m, "host-sync", message, change, line, code, m.gains.get("host-sync", 1))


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
        return Finding(
            "device", "major", f"The script crashed{stage} because {where}.", change, m.crash_line, code=MOVE
        )
    if m.gpu and m.device == "cpu" and m.updates:
        change = 'Call model.to("cuda") before making the optimizer, and move each batch there too.'
        return Finding(
            "device",
            "major",
            f"This machine has a GPU ({m.gpu}), but the model is on the CPU.",
            change,
            m.lines.get("forward"),
            code=f'device = "cuda"\nmodel.to(device)\n{MOVE}',
        )
    return None


def optimizer(m: Measurements) -> Finding | None:
    if not m.plain_sgd:
        return None
    message = "SGD without momentum usually needs more epochs for the same accuracy. This is a hint, not measured."
    change, code = "Pass momentum=0.9.", with_argument(m, "optimizer", "momentum", 0.9)
    if m.lr and m.best_batch and small_batch(m):
        change = "Pass momentum=0.9, and a tenth of the rate advised above."
        tenth = with_rate(after_pasting(m, code), scaled_rate(m, m.best_batch / m.batch_size)[0] / 10)
        code = tenth if "momentum" in tenth else f"{code}\n{tenth}"
    return Finding("optimizer", "note", message, change, m.lines.get("optimizer"), code=code)


def precision(m: Measurements) -> Finding | None:
    if not m.phases:
        return None
    if m.dtype == "bfloat16" and not m.native_bf16:
        message, change, on = "This device only emulates bf16.", "Train in fp32 on this device.", ", enabled=False"
    elif m.device.startswith("cuda") and m.tensor_cores and m.dtype == "float32" and not m.tf32:
        message = "Matrix products run in fp32 without TF32, which leaves the tensor cores idle."
        change, on = "Run the forward pass in bf16.", ""
    else:
        return None
    line = m.lines.get("forward")
    code = f'with torch.autocast("{m.device.partition(":")[0]}", torch.bfloat16{on}):\n    {source_of(line or "...")}'
    if (gain := m.gains.get("precision", 1)) < 1 / (1 - MINOR):
        message += (
            " At this size, changing that gains nothing." if "precision" in m.gains else " The cost was not measured."
        )
    return measured(m, "precision", message, change, line, code, gain)


RULES = device, small_batch, data_bound, trainer, loop, fused, host_sync, precision, optimizer


def findings_of(m: Measurements) -> list[Finding]:
    """Each one's code includes the changes before it, so that they can be pasted in turn."""
    found = []
    for finding in ranked(m):
        code = next((again.code for rule in RULES if (again := rule(m)) and again.id == finding.id), finding.code)
        found.append(replace(finding, code=code))
        m = after_pasting(m, code or "")
    return found


def ranked(m: Measurements) -> list[Finding]:
    """The wrong device first, as it voids all else; then by measured cost; then the hints."""
    found = [finding for rule in RULES if (finding := rule(m))]
    found.sort(key=lambda f: (f.id != "device", f.cost is None, f.severity != "major", -(f.cost or 0)))
    if not m.phases or any(finding.severity == "major" for finding in found):
        return found
    # A script that is twice as slow as its model alone always gets a major finding: the costliest of the causes.
    alone = m.model_rates.get(m.batch_size) or m.rate / max(m.share("forward", "backward", "optimizer"), 1e-9)
    causes = [
        finding for finding in found if finding.id in ("data-bound", "trainer", "loop", "host-sync") and finding.cost
    ]
    if alone < 2 * m.rate:
        return found
    worst = causes[0] if causes else loop(m, least=0)
    assert worst is not None
    return [replace(worst, severity="major"), *(finding for finding in found if finding is not worst)]
