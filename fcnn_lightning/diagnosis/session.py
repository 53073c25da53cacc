"""One diagnosis: run the user's code under the observer, stop it, and take the measurements."""

import traceback
from collections.abc import Callable
from statistics import fmean, median

import torch

from ..console import notice
from ..data.loader import usable_cores
from ..errors import check_range
from ..hardware import has_native_bf16, peak_memory, total_memory, uses_tf32
from .alarm import alarm
from .answer import Diagnosis
from .lines import failing_line
from .measurements import Measurements
from .observer import Observer, Stop
from .probes import run_probes
from .timeline import free_running, mean_phases, steady
from .wrappers import watching


def diagnose_call(
    function: Callable[[], object], updates: int = 200, seconds: float = 10, timeout: float = 120
) -> Diagnosis:
    """Really run a training function, stop it after `updates` updates or `seconds` of training, and explain its speed.

    `timeout` is the most that it may take besides, to start up or otherwise. The function's model keeps the updates
    that it has made.
    """
    check_range("updates", updates, 2)
    check_range("seconds", seconds, 0.01, 1e6)
    check_range("timeout", timeout, 0.01, 1e6)
    notice(
        f"Your code really runs now, with all that it does, for at most {updates} updates or {seconds:g} s of training."
    )
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()  # earlier cells of a notebook do not count
    seen, m = Observer(updates, seconds), Measurements(ending="ran to its end")
    try:
        with (
            alarm(seconds + timeout, lambda: seen.stop(f"was stopped after {seconds + timeout:g} seconds")),
            watching(seen),
        ):
            function()
    except Stop:
        pass
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            m.ending, m.crash = "failed", f"It exited with {leaving.code!r}."
    except Exception as error:
        m.ending, m.crash = "crashed", "".join(traceback.format_exception_only(error)).strip()
        if "get_ipython" in m.crash:
            m.crash += ". That is a notebook's cell magic. Remove it, or use diagnose_call in the notebook itself."
        m.crash_line, m.crash_in_evaluation = failing_line(error), seen.evaluating
    m.ending = seen.stopped or m.ending
    describe_device(seen, m)
    describe_updates(seen, m)
    if m.phases:
        notice("Trying changes on a copy of the model...")
        run_probes(seen, m)
    return Diagnosis(m)


def describe_device(seen: Observer, m: Measurements) -> None:
    m.device, m.input_device = str(seen.device), str(seen.input_device)
    m.cores, m.native_bf16 = usable_cores(), has_native_bf16(seen.device)
    m.memory_used = peak_memory(seen.device)
    m.memory_total = total_memory(seen.device)
    m.gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if seen.device.type == "cuda":
        m.tensor_cores = m.native_bf16
        m.tf32 = uses_tf32()


def describe_updates(seen: Observer, m: Measurements) -> None:
    m.updates = len(seen.timeline.updates) or seen.batch_sizes.total()
    if not (updates := steady(seen.timeline.updates)):
        return
    m.phases = mean_phases(updates)
    m.batch_size, m.images_per_update = seen.batch_size, fmean(update.images for update in updates)
    weights = next(seen.calls[0].module.parameters()).dtype if seen.calls else torch.float32
    m.dtype = str(seen.autocast or weights).removeprefix("torch.")
    sgd_groups = [group for o in seen.optimizers if isinstance(o, torch.optim.SGD) for group in o.param_groups]
    m.plain_sgd = bool(sgd_groups) and not any(group["momentum"] for group in sgd_groups)
    if seen.optimizers:
        m.optimizer, group = type(seen.optimizers[0]).__name__, seen.optimizers[0].param_groups[0]
        m.groups = sum(len(optimizer.param_groups) for optimizer in seen.optimizers)
        m.lr, m.momentum = float(group.get("initial_lr", group.get("lr", 0))), float(group.get("momentum", 0))
    m.host_reads = fmean(u.host_reads for u in updates) if median(u.host_reads for u in updates) else 0.0
    m.host_read_seconds = fmean(update.host_read_seconds for update in free_running(updates))
    lines = seen.lines | {"loop": max(seen.busy_lines, key=seen.busy_lines.__getitem__, default=None)}
    if seen.loader is not None:
        m.workers, lines["loader"] = seen.loader.num_workers, seen.loader_lines.get(seen.loader)
    m.lines = {name: line for name, line in lines.items() if line}
