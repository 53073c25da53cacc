"""`--fix` from end to end: edit a copy of the script, write it, and run both scripts."""

import io
import os
import tokenize
from collections.abc import Sequence
from importlib.util import decode_source
from pathlib import Path

import libcst as cst

from ...console import notice
from ...errors import InputError
from ...storage import write_atomically
from ..answer import Diagnosis
from ..script import HIDDEN, plain_python
from ..syntax.source import Source
from ..syntax.values import flags_of
from .changes import draft_for
from .draft import Draft, Note
from .outcome import Outcome
from .trial import Limits, trial_in_new_process


def check_output(script: Path, output: Path) -> None:
    """Before anything runs."""
    if output.exists() and output.samefile(script):
        raise InputError(f"--fix {output} is the script itself, which is never changed. Choose another name.")
    if os.path.lexists(output):
        raise InputError(f"--fix {output} exists already. Choose another name, or delete it.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"--fix {output} cannot be written: {folder} is not a folder that you can write to")


def fix_script(script: Path, arguments: Sequence[str], output: Path, diagnosis: Diagnosis, limits: Limits) -> Outcome:
    m, content = diagnosis.measurements, script.read_bytes()
    outcome = Outcome(diagnosis, script, output)
    if not m.phases:
        return outcome
    text = decode_source(content)
    try:
        source = Source(plain_python(text), script.name)
    except cst.ParserSyntaxError as error:
        outcome.notes.append(Note(f"The script could not be parsed for editing: {error.message}"))
        return outcome
    draft = draft_for(source, m, diagnosis.findings)
    outcome.notes = draft.notes
    if not draft.made:
        return outcome

    outcome.changes, outcome.old_text, outcome.new_text = draft.made, text, draft.text().replace(HIDDEN, "")
    outcome.arguments = without_options(draft, arguments)
    if outcome.arguments != list(arguments):
        outcome.notes.append(Note("Leave out the options whose defaults were changed, as the command below does."))
    if output.absolute().parent.resolve() != script.absolute().parent.resolve():
        outcome.notes += needs_of_its_folder(source, script)
    check_output(script, output)  # the script itself may have made such a file
    write_atomically(output, encoded_like(content, outcome.new_text))

    home = script.absolute().parent
    notice(f"Running {script} for up to {limits.seconds:g} s of training...")
    outcome.original = trial_in_new_process(script, arguments, limits, m.batch_size, home)
    notice(f"Running {output} in the same way...")
    outcome.fixed = trial_in_new_process(output, outcome.arguments, limits, m.batch_size, home)
    return outcome


def encoded_like(original: bytes, text: str) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(original).readline)
    return text.replace("\n", "\r\n" if b"\r\n" in original else "\n").encode(encoding)


def without_options(draft: Draft, arguments: Sequence[str]) -> list[str]:
    """`--batch_size 1` on the command line would undo the new default."""
    known = [flag for option in draft.source.calls_of("add_argument") for flag in flags_of(option)]
    kept, rest = [], iter(arguments)
    for word in rest:
        name, equals, _ = word.partition("=")
        if name.startswith("--") and name not in known:  # argparse takes the beginning of a name too
            name = next((flag for flag in known if flag.startswith(name) and name != "--"), name)
        if name in draft.flags:
            if not equals:
                next(rest, None)
        elif not (word[:2] in draft.flags and name not in known):  # as in -b1
            kept.append(word)
    return kept


def needs_of_its_folder(source: Source, script: Path) -> list[Note]:
    modules: list[cst.CSTNode] = [alias.name for line in source.all(cst.Import) for alias in line.names]
    modules += [line.module for line in source.all(cst.ImportFrom) if line.module]
    needs = [module for module in modules if is_in_folder(source.code(module).partition(".")[0], script.parent)]
    needs += [name for name in source.all(cst.Name) if name.value == "__file__"]
    return [
        Note(f"Move the copy next to {script}: it needs files from there.", source.line(node)) for node in needs[:1]
    ]


def is_in_folder(module: str, folder: Path) -> bool:
    return (folder / f"{module}.py").is_file() or any((folder / module).glob("*.py"))
