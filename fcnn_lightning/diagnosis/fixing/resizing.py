"""Changing a DataLoader's batch size, at the constant or the default that it comes from where that is safe."""

import libcst as cst

from ..syntax.loops import Loop, loops_over
from ..syntax.source import Source, calls_in, name_of, number_of
from ..syntax.values import Origins, batch_size_given, origins_of, other_uses
from .assumptions import assumptions_of
from .draft import Draft
from .totals import Objection, loose_figures, means_of_means, wrong_means


def size_origins(source: Source, loader: cst.Call) -> Origins:
    given = batch_size_given(source, loader)
    return origins_of(source, given) if given else Origins(is_complete=False)


def is_resized(draft: Draft, loader: cst.Call) -> bool:
    return any(map(draft.is_edited, size_origins(draft.source, loader).numbers))


def resize(draft: Draft, loader: cst.Call, old: int, new: int, trains: bool) -> None:
    source = draft.source
    origins, loops = size_origins(source, loader), loops_over(source, loader)
    check_loops(draft, loops, old, origins.names)

    others = {call: size_origins(source, call) for call in source.calls_of("DataLoader") if call is not loader}
    sharing = [call for call, theirs in others.items() if set(theirs.numbers) & set(origins.numbers)]
    their_loops = [loop for call in sharing for loop in loops_over(source, call)]
    can_share = trains and not any(objections(source, loop, old, origins.names) for loop in their_loops)

    in_other_loaders = [step for theirs in others.values() for step in theirs.steps]
    uses = [use for use in other_uses(source, origins) if use not in in_other_loaders]
    uses = [use for use in uses if not untie_shape(draft, use) and not is_for_showing(source, use, loops)]
    if trains or sharing:  # what another loader's loop does with the value is its own affair
        uses = [use for use in uses if not source.is_within(use, *(loop.node for loop in their_loops))]
    for use in uses:
        if not isinstance(source.parents[use], cst.BinaryOperation | cst.AugAssign):
            raise draft.unsafe("this line depends on the batch size too", use)

    if (can_share or not sharing) and draft.set_origins(origins, old, new):
        for use in uses:
            draft.note("This follows the new batch size. An epoch's last batch can be smaller.", use)
    elif uses and trains:
        raise draft.unsafe("this line would go on with the old batch size", uses[0])
    else:
        their_loops = []
        draft.set_here(loader, "batch_size", 1, new)
    for loop in [*loops, *their_loops]:
        for number in literal_sizes(loop, old):
            untie_shape(draft, number)
        if not loop.trains:
            caution = f"This is a mean of batch means, which is exact only if {new} divides the set's size."
            for mean in means_of_means(source, loop, origins.names):
                draft.note(caution, mean.division)


def is_for_showing(source: Source, use: cst.CSTNode, loops: list[Loop]) -> bool:
    """A tutorial shows its first batch `for j in range(batch_size)`, which holds for any full batch."""
    call = source.parents.get(source.parents[use])
    is_range = isinstance(call, cst.Call) and name_of(call) == "range" and len(call.args) == 1
    return is_range and not source.is_within(use, *(part for loop in loops for part in loop.parts))


def check_loops(draft: Draft, loops: list[Loop], size: int, size_names: set[str]) -> None:
    for loop in loops:
        for node, what in objections(draft.source, loop, size, size_names):
            raise draft.unsafe(f"this line {what}", node)
        for node, what in wrong_means(draft.source, loop, size_names):  # in training that spoils only a printed figure
            draft.note(f"This line {what}, so its figure is no longer right.", node)


def objections(source: Source, loop: Loop, size: int, size_names: set[str]) -> list[Objection]:
    found = list(assumptions_of(source, loop, size))
    if not loop.trains:
        found += wrong_means(source, loop, size_names)
        found += loose_figures(source, loop, size_names)
        for use in source.nodes:
            is_size = name_of(use) in size_names and source.is_read(use) and source.is_within(use, loop.node)
            if is_size and not is_passed_on(source, use) and reshaped_by(source, use) is None:
                found.append((use, "takes every batch to be full"))
    return found


def is_passed_on(source: Source, node: cst.CSTNode) -> bool:
    """As in `for x, y in DataLoader(data, batch_size)`, or in Lightning's `self.log(..., batch_size=...)`."""
    call = source.enclosing(node, cst.Call)
    return call in source.calls_of("DataLoader") or name_of(call) in ("log", "log_dict")


def reshaped_by(source: Source, size: cst.CSTNode) -> cst.Name | None:
    """`x`, if this is the first argument of `x.view(...)`."""
    given = source.parents[size]
    match source.parents.get(given):
        case cst.Call(func=cst.Attribute(value=cst.Name() as tensor) as method, args=[first, _, *_]) if first is given:
            return tensor if name_of(method) in ("view", "reshape") and tensor.value not in ("torch", "np") else None
    return None


def untie_shape(draft: Draft, size: cst.CSTNode) -> bool:
    """`x.view(BATCH, -1)` becomes `x.view(len(x), -1)`, which also holds for an epoch's last batch."""
    tensor = reshaped_by(draft.source, size)
    if tensor is not None and not draft.is_edited(size):
        draft.replace(size, f"len({tensor.value})")
    return tensor is not None


def literal_sizes(loop: Loop, size: int) -> list[cst.CSTNode]:
    """The 4 in `images.view(4, 784)`."""
    reshapes = [call for call in calls_in(loop.node, "view", "reshape") if call.args]
    of_batch = [call for call in reshapes if name_of(getattr(call.func, "value", None)) in loop.batch_names]
    return [call.args[0].value for call in of_batch if number_of(call.args[0].value) == size]
