"""A net or a module by its name, `file:Name`, and the name of one that was passed from Python."""

import argparse
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from ..errors import InputError


def imported(given: Any, setting: Literal["net", "module"]) -> Any:
    """What `file:Name` names, with the file in the working folder or installed. An object is returned as it is."""
    if not isinstance(given, str):
        return given
    if given.startswith("<"):
        how = f"train(..., {setting}=...)"
        raise InputError(f"this run's {setting} was {given}, which cannot be imported. Pass it again: {how}")
    path, colon, name = given.rpartition(":")
    if not colon:
        raise InputError(f"{setting} is {given!r}; expected file:Name, such as mine:Mine for a class in mine.py")
    file = Path(path)
    folder = str(file.parent.absolute())
    sys.path.insert(0, folder)
    try:
        return resolve_name(f"{file.name.removesuffix('.py')}:{name}")
    except Exception as error:  # the user's file can fail in any way
        raise InputError(f"{setting} {given} cannot be imported: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def add_own_code_flags(parser: argparse.ArgumentParser) -> None:
    """For the commands that load a run: a folder never runs the code that it names."""
    parser.add_argument("--net", metavar="FILE:NAME", help="the net, if the run trained one of your own")
    parser.add_argument("--module", metavar="FILE:NAME", help="your module, if it has its own forward or net")


def path_of(given: Any) -> str:
    """How config.yaml names a net or a module that was passed from Python."""
    name = getattr(given, "__qualname__", "<")
    return f"<a {type(given).__name__} from Python>" if "<" in name else f"{given.__module__}:{name}"
