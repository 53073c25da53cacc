"""A diagnosis, in words and as JSON."""

import textwrap
from dataclasses import asdict
from typing import Any

from ..console import text_table
from .findings import findings_of
from .measurements import Measurements

PHASE_NAMES = {"data": "waiting for data", "trainer": "Lightning's Trainer", "logging": "self.log and progress bar"}
SUITED = (
    "Your net, here called model, also suits this package's fast path, which adds CUDA graphs, curves and resuming:"
)
LOW_MEMORY = (
    "Low memory use is not a fault: memory is room, not speed. A small model needs little of it however fast it runs, "
    "so judge by images a second and by time to accuracy."
)


class Diagnosis:
    def __init__(self, measurements: Measurements) -> None:
        self.measurements = measurements
        self.findings = findings_of(measurements)
        gains = [finding.speedup for finding in self.findings if finding.speedup]
        self.speedup = gains[0] if len(gains) == 1 else measurements.gains.get("all")  # of all the changes together

    def as_dict(self) -> dict[str, Any]:
        return {
            "findings": [asdict(finding) for finding in self.findings],
            "speedup": self.speedup,
            "measurements": asdict(self.measurements),
        }

    def __repr__(self) -> str:
        m = self.measurements
        parts = [wrap(f"The script {m.ending}.")]
        if m.crash:
            parts.append(wrap(m.crash) + (f"\n  at {m.crash_line}" if m.crash_line else ""))
        if m.phases:
            parts += timing(m)
        elif not m.crash:
            reason = (
                "Too few updates were seen to time one"
                if m.updates
                else "No training was seen: no backward pass ran in this process"
            )
            parts.append(wrap(f"{reason}. Check the script's arguments; if it needs long to start, raise the timeout."))
        for n, finding in enumerate(self.findings, 1):
            cost = f", about {finding.cost:.0%} of the time" if finding.cost else ""
            gain = finding.speedup and f"Gain: about {finding.speedup:.1f} times as fast, from this change alone."
            body = [finding.message, finding.line and f"Where: {finding.line}", f"Change: {finding.change}"]
            lines = [f"{n}. {finding.id} ({finding.severity}{cost})", *(wrap(text, "   ") for text in body if text)]
            lines += [textwrap.indent(finding.code or "", " " * 7), wrap(gain or "", "   ")]
            parts.append("\n".join(filter(None, lines)))
        parts += [wrap(f"Not measured: {reason}") for reason in m.skipped]
        if m.suited_net:
            call = f'train("baseline", {{"data.resident": True}}, net={m.suited_net})'
            parts.append(f"{wrap(SUITED)}\n    from fcnn_lightning import train\n    {call}")
        if m.phases and not m.skipped and not any(finding.severity == "major" for finding in self.findings):
            parts.append("Nothing major was found.")
        if self.speedup:
            parts.append(
                wrap(f"All of the changes together: about {self.speedup:.1f} times as fast, as measured on a copy.")
            )
        return "\n\n".join(parts)


def wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)


def timing(m: Measurements) -> list[str]:
    rows = [[f"  {PHASE_NAMES.get(p, p)}", f"{1000 * s:.2f} ms", f"{m.share(p):.0%}"] for p, s in m.phases.items()]
    head = f"An update of {m.images_per_update:.0f} image(s) takes {1000 * m.update_seconds:.2f} ms on {m.device}:"
    no_loader = (
        "\n  Batches came from no plain DataLoader, so making them counts as other." if m.workers is None else ""
    )
    figures = [f"speed    {m.rate:,.0f} images/s"]
    if m.flops_per_image and m.matmul_flops:
        used = m.flops_per_image * m.rate
        figures.append(
            f"compute  {used / 1e9:,.1f} GFLOP/s, {used / m.matmul_flops:.1%} of the {m.matmul_flops / 1e9:,.0f} "
            "that this device reaches on large matrix products"
        )
    figures.append(f"memory   {m.memory_used / 1e9:.2f} of {m.memory_total / 1e9:.0f} GB")
    low = [wrap(LOW_MEMORY)] if m.memory_used < m.memory_total / 2 else []
    return [f"{head}\n{text_table(rows)}{no_loader}", "\n".join(figures), *low]
