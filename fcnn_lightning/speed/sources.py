"""Whose code a function is, and which names it mentions."""

import dis
import sys
import sysconfig
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType

# Code that keeps no state of its own between updates, or whose state is guarded in another way.
TRUSTED = (
    *("torch", __package__, "abc", "builtins", "collections", "_collections_abc", "contextlib", "copy", "dataclasses"),
    *("enum", "functools", "inspect", "math", "numbers", "numpy", "typing", "typing_extensions", "warnings", "weakref"),
)
# The parts of torch that do keep state. They are followed like the user's own code.
FOLLOWED = (
    *("torch.nn.modules", "torch.nn.utils.prune", "torch.nn.utils.parametrize", "torch.nn.utils.parametrizations"),
    *("torch.nn.utils.spectral_norm", "torch.nn.utils.weight_norm", "torch.optim.lr_scheduler"),
    *("torch.optim.swa_utils", "torch.utils.data", "torch.utils.tensorboard"),
)
INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parent))


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


@lru_cache(4096)
def is_trusted(module: str) -> bool:
    if module == "torch.nn.modules.module":  # only calls `forward` and the hooks
        return True
    return is_within(module, TRUSTED) and not is_within(module, FOLLOWED)


@lru_cache(4096)
def is_lightning(module: str) -> bool:
    return is_within(module, ("lightning", "lightning_utilities"))


def is_users(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


def is_users_file(file: str | None) -> bool:
    return file is not None and not (file.startswith((*INSTALLED, "<frozen")) or "-packages" in file)


def place(code: CodeType, line: int | None = None) -> str:
    return f"{code.co_filename}, line {line or code.co_firstlineno}"


def users_line(frame: FrameType | None = None) -> str:
    """The innermost line on the stack that the user wrote."""
    frame = frame or sys._getframe()
    while frame and not is_users(frame.f_code):
        frame = frame.f_back
    return place(frame.f_code, frame.f_lineno) if frame else ""


@dataclass(frozen=True)
class Mentions:
    attributes: frozenset[str]  # and strings, which `getattr` may be given
    globals: frozenset[str]


@lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    strings = {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}
    used = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME"))}
    return Mentions(frozenset({*code.co_names, *strings, code.co_name}), frozenset(used))


def line_that_mentions(code: CodeType, name: str) -> int | None:
    lines, line = dict(dis.findlinestarts(code)), None
    for step in dis.get_instructions(code):
        line = lines.get(step.offset) or line
        if step.argval == name and not step.opname.startswith(("COPY", "MAKE")):
            return line
    return None


@lru_cache(4096)
def times_read(code: CodeType, variable: str) -> float:
    """At how many places a function reads a local variable. Infinite if it lends it to another name or function."""
    if variable in code.co_cellvars:
        return float("inf")
    steps, count = list(dis.get_instructions(code)), 0
    for step, following in pairwise(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and variable in names:
            if following.opname.startswith("STORE"):
                return float("inf")
            count += names.count(variable)
    return count
