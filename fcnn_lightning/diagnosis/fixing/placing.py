"""Edits that put batches on the device: `resident`, and the `.to(device)` that an evaluation loop forgot."""

import libcst as cst
from libcst.metadata import Assignment

from ..measurements import Measurements
from ..syntax.loops import Loop, is_for_evaluation, is_repeated, loops_over
from ..syntax.source import Source, argument, calls_in, name_of, names_in
from .draft import Draft

MOVES = ("to", "cuda", "cpu")


def make_resident(draft: Draft, loader: cst.Call, m: Measurements) -> None:
    source = draft.source
    if is_repeated(source, loader):
        raise draft.unsafe("the loader is made anew in a loop, so the set would be read anew too", loader)
    given = argument(loader, "dataset", 0)
    names = {"dataset", name_of(given.value) if given else "dataset"}
    for target in source.all(cst.Attribute):
        is_later = source.positions[target].start.line > source.positions[loader].start.line
        if is_later and source.is_written(target) and names_in(target.value) & names:
            raise draft.unsafe("this line changes the data set after it would have been read", target)

    function = cst.Name(draft.use("resident"))
    device = [cst.Arg(cst.SimpleString('"cpu"'))] if needs_batches_on_the_cpu(source, m) else []
    draft.edit(loader, lambda call: cst.Call(function, [cst.Arg(call), *device]))


def needs_batches_on_the_cpu(source: Source, m: Measurements) -> bool:
    """Also on another machine: by default, `resident` takes a GPU wherever there is one."""
    if m.gpu and m.device == "cpu":
        return True
    if "trainer" not in m.lines and not calls_in(source.module, "to", "cuda"):
        return True
    # `image.numpy()`, as in a tutorial's imshow, fails on a GPU. Inside a Dataset it is harmless.
    reads = [call for call in source.calls_of("numpy") if not source.enclosing(call, cst.ClassDef)]
    return any("cpu" not in names_in(call) for call in reads)


def move_evaluation_batches(draft: Draft, training: list[Loop]) -> None:
    """Where training moves its batches and evaluation does not, the script crashes on a GPU, at its very end."""
    source = draft.source
    moves = [call for loop in training for call in calls_in(loop.node, "to") if is_move_of_a_batch(call, loop)]
    is_brought_back = any(isinstance(source.parents[call], cst.Expr | cst.Assign) for call in source.calls_of("cpu"))
    if not moves or is_brought_back or any(source.enclosing(call, cst.ClassDef) for call in source.calls_of("to")):
        return
    device = name_of(moves[0].args[0].value)
    for loader in source.calls_of("DataLoader"):
        for loop in loops_over(source, loader) if is_for_evaluation(source, loader) else []:
            is_moved = any(calls_in(part, *MOVES) for part in loop.parts)
            if not is_moved and is_known_at(source, device, loop.node) and loop.feeds_a_function:
                add_move(draft, loop, device, like=training[0])


def is_known_at(source: Source, name: str, node: cst.CSTNode) -> bool:
    scope, line = source.scopes.get(node), source.positions[node].start.line
    bindings = [binding for binding in scope[name] if isinstance(binding, Assignment)] if scope else []
    return any(b.scope is not scope or source.positions[b.node].start.line < line for b in bindings)


def is_move_of_a_batch(call: cst.Call, loop: Loop) -> bool:
    match call:
        case cst.Call(func=cst.Attribute(value=cst.Name(value=tensor)), args=[cst.Arg(value=cst.Name() as device), *_]):
            return tensor in loop.batch_names and "dev" in device.value.lower()
    return False


def add_move(draft: Draft, loop: Loop, device: str, like: Loop) -> None:
    match loop.node:
        case cst.For(target=cst.Tuple(elements=[first, second]), body=cst.IndentedBlock() as body) if not loop.index:
            names = [name_of(first.value), name_of(second.value)]
            if len(like.batch_names) != 2 or not all(names) or draft.is_edited(body):
                return
            line = cst.parse_statement(f"{', '.join(names)} = {', '.join(f'{name}.to({device})' for name in names)}")
            draft.edit(body, lambda block: block.with_changes(body=[line, *block.body]))
            draft.made.append("The evaluation loop moves its batches to the device. On a GPU it would have crashed.")
