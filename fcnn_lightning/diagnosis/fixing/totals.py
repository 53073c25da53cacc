"""The totals that a loop adds up, and whether its figures stay right when the batches grow.

A total over samples, such as the number of right answers, is the same at any batch size. A total of batch means is not,
and nor is the number of batches. Those two are right only if one is divided by the other. At batch size 1 the kinds
cannot be told apart by their values, so scripts mix them up and still print the right score.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ..syntax.loops import Loop
from ..syntax.source import Source, calls_in, find, name_of, names_in, number_of

Objection = tuple[cst.CSTNode, str]  # where, and what that line does
OVER_SAMPLES = ("sum", "count_nonzero", "size", "len", "numel", "tolist", "list")
CONVERTING = ("item", "float", "int", "double", "cpu", "detach", "numpy")
SUMMING = re.compile(r"""reduction\s*=\s*["']sum|size_average\s*=\s*False""")


@dataclass(frozen=True)
class Addition:
    """`total += value`, or `total = total + value`."""

    node: cst.CSTNode
    total: cst.CSTNode
    value: cst.CSTNode


@dataclass(frozen=True)
class Mean:
    """A total, divided by something."""

    division: cst.CSTNode
    divisor: cst.CSTNode
    is_over_samples: bool
    is_by_batches: bool


def additions_in(source: Source, loop: Loop) -> list[Addition]:
    found = []
    for node in find(cst.AugAssign, loop.node):
        if isinstance(node.operator, cst.AddAssign):
            found.append(Addition(node, node.target, node.value))
    for assignment in find(cst.Assign, loop.node):
        match assignment:
            case cst.Assign(targets=[only], value=cst.BinaryOperation(operator=cst.Add(), left=left, right=right)):
                if source.code(left) == source.code(only.target):
                    found.append(Addition(assignment, only.target, right))
    return found


def adds_up_samples(source: Source, value: cst.CSTNode | None, size_names: set[str], depth: int = 12) -> bool:
    """Whether it grows with the batch, as `(guesses == labels).sum()` and `loss.item() * len(labels)` do."""
    if value is None or depth == 0:
        return False
    if name_of(value) in size_names or name_of(value) == "shape":
        return True
    if isinstance(value, cst.Call) and name_of(value) in OVER_SAMPLES:
        return True
    if isinstance(value, cst.Call) and any(SUMMING.match(source.code(given)) for given in value.args):
        return True
    return any(adds_up_samples(source, part, size_names, depth - 1) for part in made_from(source, value))


def made_from(source: Source, value: cst.CSTNode) -> list[cst.CSTNode | None]:
    """The expressions that pass on to this one whether they grow with the batch."""
    match value:
        case cst.BinaryOperation(operator=cst.Divide()):
            return []
        case cst.BinaryOperation(left=left, right=right):
            return [left, right]
        case cst.UnaryOperation(expression=inner) | cst.Subscript(value=inner):
            return [inner]
        case cst.Attribute(value=inner, attr=cst.Name("data")):
            return [inner]
        case cst.Call(func=cst.Attribute(value=inner)) if name_of(value) in CONVERTING:
            return [inner]
        case cst.Call(args=[only]) if name_of(value) in CONVERTING:
            return [only.value]
        case cst.Call(func=function):  # a function of this file, or `criterion = nn.MSELoss(reduction="sum")`
            return [function, *(result.value for result in find(cst.Return, *source.functions_called(value)))]
        case cst.Name() | cst.Attribute():
            return [source.value_written(target) for target in source.writes_of(value)]
    return []


def batch_counts(source: Source, loop: Loop) -> list[cst.CSTNode]:
    """Wherever the script reads how many batches there are, or have been."""
    variables = [addition.total for addition in additions_in(source, loop) if is_counter(source, addition, loop)]
    if isinstance(loop.node, cst.For):
        variables += [name for name in find(cst.Name, loop.node.target) if name.value == loop.index]
    reads: list[cst.CSTNode] = []
    for length in loop.lengths:
        parent = source.parents[length]
        if isinstance(parent, cst.Assign):  # n = len(loader)
            variables += [assigned.target for assigned in parent.targets]
        else:
            reads.append(length)
    return reads + [read for variable in variables for read in source.reads_of(variable)]


def is_counter(source: Source, addition: Addition, loop: Loop) -> bool:
    """One in an inner loop counts samples."""
    return number_of(addition.value) == 1 and source.enclosing(addition.node, cst.For) is loop.node


def means_of(source: Source, addition: Addition, loop: Loop, size_names: set[str]) -> Iterator[Mean]:
    is_over_samples, counts = adds_up_samples(source, addition.value, size_names), batch_counts(source, loop)
    for division, divisor in divisions_of(source, addition.total):
        if number_of(divisor) is not None and source.is_within(division, loop.node):
            continue  # a mean over the last few batches, which follows its counter
        is_by_batches = any(source.is_within(count, divisor) for count in counts)
        is_by_batches |= any("batches" in name for name in names_in(divisor))
        yield Mean(division, divisor, is_over_samples, is_by_batches)


def means_in(source: Source, loop: Loop, size_names: set[str]) -> list[Mean]:
    totals = [addition for addition in additions_in(source, loop) if number_of(addition.value) is None]
    return [mean for addition in totals for mean in means_of(source, addition, loop, size_names)]


def divisions_of(source: Source, total: cst.CSTNode) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """Each with its divisor."""
    for mention in source.mentions_of(total):
        below = mention
        for above in source.ancestors(mention):
            match above:
                case cst.BinaryOperation(operator=cst.Divide() | cst.FloorDivide(), left=left) if left is below:
                    yield above, above.right
                    break
                case cst.AugAssign(operator=cst.DivideAssign(), target=target) if target is below:
                    yield above, above.value
                    return  # it is a mean from here on
            below = above


def wrong_means(source: Source, loop: Loop, size_names: set[str]) -> Iterator[Objection]:
    for mean in means_in(source, loop, size_names):
        if mean.is_over_samples and mean.is_by_batches:
            yield mean.division, "divides a total over samples by a number of batches"
        elif not mean.is_over_samples and not mean.is_by_batches:
            yield mean.division, "divides a total over batches by a number of samples"


def means_of_means(source: Source, loop: Loop, size_names: set[str]) -> list[Mean]:
    """These give a short last batch the weight of a full one."""
    return [mean for mean in means_in(source, loop, size_names) if mean.is_by_batches and not mean.is_over_samples]


def loose_figures(source: Source, loop: Loop, size_names: set[str]) -> Iterator[Objection]:
    """Figures that change with the batch size, and go where they cannot be followed: returned, listed or printed."""
    additions = additions_in(source, loop)
    for addition in additions:
        is_over_batches = number_of(addition.value) is None and not adds_up_samples(source, addition.value, size_names)
        if is_over_batches and not list(divisions_of(source, addition.total)):
            yield addition.node, "adds up one figure for each batch, of which there would be fewer"
    for call in calls_in(loop.node, "append"):
        if call.args and adds_up_samples(source, call.args[0].value, size_names):
            yield call, "keeps one total for each batch, of which there would be fewer"

    explained = [mean.divisor for mean in means_of_means(source, loop, size_names)]
    explained += [addition.node for addition in additions if is_counter(source, addition, loop)]
    for count in batch_counts(source, loop):
        if not source.is_within(count, *explained) and not only_shows_progress(source, count, loop):
            yield count, "uses the number of batches, which would be smaller"


def only_shows_progress(source: Source, count: cst.CSTNode, loop: Loop) -> bool:
    """Also where a name such as `i` is used again for something else."""
    callers = [name_of(above) for above in source.ancestors(count) if isinstance(above, cst.Call)]
    is_earlier = source.positions[count].start.line < source.positions[loop.node].start.line
    if "tqdm" in callers or ("print" in callers and is_earlier and not source.enclosing(count, cst.BinaryOperation)):
        return True
    other_loops = [above for above in source.ancestors(count) if isinstance(above, cst.For) and above is not loop.node]
    return any(name_of(count) in names_in(other.target) for other in other_loops)
