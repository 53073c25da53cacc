"""Running a user's script as `python script.py` would, also if it was exported from a notebook."""

import re
import sys
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType

from ..console import notice

EXPORTED = re.compile(r"(?m)^([ \t]*)get_ipython\(\)\.(?:run_line_magic|system|magic)\(.*\)$")


def compiled(path: Path) -> CodeType:
    """Lines that only a notebook understands become `pass`. One that starts with % may also be sound Python."""
    source, skipped = EXPORTED.subn(r"\1pass", decode_source(path.read_bytes()))
    lines = source.split("\n")
    while True:
        try:
            code = compile("\n".join(lines), path, "exec", dont_inherit=True)
            break
        except SyntaxError as error:
            n = min(error.lineno or 1, len(lines)) - 1
            if not (match := re.match(r"(\s*)[!%]", lines[n])):
                raise
            lines[n], skipped = f"{match[1]}pass", skipped + 1
    if skipped:
        notice(f"Passing over {skipped} line(s) with ! or % commands, which only a notebook understands.")
    return code


def run_script(path: Path) -> None:
    code, module, ours = compiled(path), ModuleType("__main__"), sys.modules["__main__"]
    module.__file__ = str(path)
    sys.modules["__main__"] = module  # where pickle looks for the script's classes
    try:
        exec(code, vars(module))
    finally:
        sys.modules["__main__"] = ours
