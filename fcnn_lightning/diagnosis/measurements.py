"""Everything that was measured, as plain values. The findings are a pure function of these."""

from dataclasses import dataclass, field

LIGHTNING_PHASES = ("trainer", "logging")
PHASES = ("data", "transfer", "forward", "backward", "optimizer", *LIGHTNING_PHASES, "other")


@dataclass
class Measurements:
    # How the script ended, and where it ran. A line is "file:number: source".
    ending: str = ""
    crash: str | None = None
    crash_line: str | None = None
    crash_in_evaluation: bool = False
    device: str = "cpu"
    input_device: str | None = None  # of the last forward pass
    gpu: str | None = None  # the name of one that is there, used or not
    tensor_cores: bool = False  # TF32 and bf16: Ampere or later
    native_bf16: bool = False  # on the model's device

    # An update of the script. `phases` is empty if none was seen whole.
    updates: int = 0
    phases: dict[str, float] = field(default_factory=dict)  # seconds
    batch_size: int = 0  # images in a forward pass
    images_per_update: float = 0.0
    dtype: str = "float32"  # of the matrix products
    tf32: bool = False
    plain_sgd: bool = False
    optimizer: str | None = None  # its class, if there is one
    lr: float = 0.0
    groups: int = 1  # of parameters, over all optimizers; lr and momentum are the first's
    momentum: float = 0.0
    cores: int = 1
    workers: int | None = None  # None: no DataLoader
    host_reads: float = 0.0
    host_read_seconds: float = 0.0
    lines: dict[str, str] = field(default_factory=dict)  # of the loader, the optimizer and so on
    memory_used: int = 0
    memory_total: int = 0

    # Probes, on copies. Rates are images a second.
    flops_per_image: float | None = None
    matmul_flops: float | None = None
    model_rates: dict[int, float] = field(default_factory=dict)  # by batch size, without loading
    best_batch: int | None = None  # where the gains flatten
    best_batch_rate: float | None = None  # with the script's loader
    loader_rates: dict[int, float] = field(default_factory=dict)  # by worker count
    resident_rate: float | None = None
    other_precision_rate: float | None = None  # bf16 in place of fp32, or the reverse
    best_workers: int | None = None
    not_resident: str | None = None  # why `resident` would refuse the loader
    gains: dict[str, float] = field(default_factory=dict)  # how many times as fast with each change, and with "all"
    suited_net: str | None = None  # how to write it for train(net=...), if it fits there
    skipped: list[str] = field(default_factory=list)  # probes that failed, and why

    @property
    def update_seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def rate(self) -> float:
        return self.images_per_update / self.update_seconds

    def share(self, *phases: str) -> float:
        return sum(self.phases.get(phase, 0) for phase in phases) / self.update_seconds
