"""Code that counts on the size of its batches, and would crash or print a wrong figure with larger ones."""

import re
from collections.abc import Iterator

import libcst as cst

from ..syntax.loops import Loop
from ..syntax.source import Source, calls_in, find, name_of, names_in, number_of, walk

Assumption = tuple[cst.CSTNode, str]  # where, and what it does
REDUCING = {"sum", "mean", "count_nonzero", "norm", "size", "shape", "len"}
LOSS = re.compile(r"loss|criterion|cost|entropy|acc", re.IGNORECASE)


def assumptions_of(source: Source, loop: Loop, size: int) -> Iterator[Assumption]:
    for call in [call for part in loop.parts for call in calls_in(part, "range")]:
        if len(call.args) == 1 and number_of(call.args[0].value) == size:
            yield call, f"goes through exactly {size} sample(s) of each batch"
    if size > 1:
        for addition in find(cst.AugAssign, loop.node):
            if number_of(addition.value) == size:
                yield addition, f"counts {size} samples for each batch"
    else:
        yield from single_samples(source, loop)
    if not loop.trains:
        for leaving in find(cst.Break, loop.node):
            if source.enclosing(leaving, cst.For) is loop.node:
                yield leaving, "stops after a number of batches"


def single_samples(source: Source, loop: Loop) -> Iterator[Assumption]:
    for node in (node for part in loop.parts for node in walk(part)):
        if isinstance(node, cst.Call) and takes_one_sample(source, node, loop):
            yield node, "takes a batch to be one sample"
        elif isinstance(node, cst.Subscript) and is_first_sample(node, loop):
            yield node, "looks only at the first sample of a batch"
        elif isinstance(node, cst.If | cst.IfExp) and names_in(node.test) & loop.batch_names:
            yield node, "decides by one sample's value"


def takes_one_sample(source: Source, call: cst.Call, loop: Loop) -> bool:
    name, is_method = name_of(call), isinstance(call.func, cst.Attribute)
    subject = call.func.value if isinstance(call.func, cst.Attribute) else None
    others = list(call.args)
    if others and (not is_method or name_of(subject) in ("torch", "np", "numpy")):
        subject = others.pop(0).value
    if subject is None:
        return False
    if name in ("argmax", "argmin", "max", "min", "flatten", "ravel"):  # over all of the batch, without a dimension
        return is_method and not others
    if name in ("item", "int", "float") and (name == "item" or not is_method):
        return not is_reduced(source, subject)
    if name == "append" and others and not loop.trains:
        return not is_reduced(source, others[0].value)
    first = others[0].value if others else None
    if name in ("squeeze", "unsqueeze"):
        return number_of(first) == 0 or (first is None and name_of(subject) in loop.batch_names)
    return name in ("equal", "allclose")


def is_first_sample(node: cst.Subscript, loop: Loop) -> bool:
    """`batch[0]`, `shape[0]` and `max(1)[0]` pick something else."""
    index = node.slice[0].slice
    if not (isinstance(index, cst.Index) and number_of(index.value) == 0 and isinstance(node.value, cst.Name)):
        return False
    return not (len(loop.batch_names) == 1 and node.value.value in loop.batch_names)


def is_reduced(source: Source, value: cst.CSTNode, depth: int = 3) -> bool:
    """Whether it is one number for a whole batch."""
    names = names_in(value)
    if names & REDUCING or any(map(LOSS.search, names)):
        return True
    earlier = [source.value_written(target) for name in find(cst.Name, value) for target in source.writes_of(name)]
    return depth > 0 and any(is_reduced(source, each, depth - 1) for each in earlier if each)


def wrong_means(source: Source, loop: Loop, size_names: set[str]) -> Iterator[Assumption]:
    """A total over samples that is divided by a number of batches, or the reverse, is right only at one batch size."""
    for division, is_over_samples, is_by_batches in means_in(source, loop, size_names):
        if is_over_samples == is_by_batches:
            total, count = ("samples", "batches") if is_over_samples else ("batches", "samples")
            yield division, f"divides a total over {total} by a number of {count}"


def means_of_means(source: Source, loop: Loop, size_names: set[str]) -> list[cst.CSTNode]:
    """These give a short last batch the weight of a full one."""
    means = means_in(source, loop, size_names)
    return [division for division, is_over_samples, is_by_batches in means if is_by_batches and not is_over_samples]


def means_in(source: Source, loop: Loop, size_names: set[str]) -> Iterator[tuple[cst.CSTNode, bool, bool]]:
    """Each division of a total that the loop adds up, whether that is over samples, and whether it is by batches."""
    additions = [
        addition for addition in find(cst.AugAssign, loop.node) if isinstance(addition.operator, cst.AddAssign)
    ]
    counters = {name_of(addition.target) for addition in additions if number_of(addition.value) == 1} | {loop.index}
    for addition in additions:
        if number_of(addition.value) is not None:
            continue
        is_over_samples = adds_up_samples(source, addition.value, size_names)
        for division, divisor in divisions_of(source, addition.target):
            if number_of(divisor) is not None and source.is_within(division, loop.node):
                continue  # a mean over the last few batches, which follows its counter
            lengths = [call for call in calls_in(divisor, "len") if "load" in source.code(call).lower()]
            is_by_batches = bool(names_in(divisor) & counters) or any(
                not names_in(length) & {"dataset", "sampler"} for length in lengths
            )
            is_by_batches |= any("batches" in name for name in names_in(divisor))
            yield division, is_over_samples, is_by_batches


def adds_up_samples(source: Source, value: cst.CSTNode, size_names: set[str]) -> bool:
    earlier = [source.value_written(target) for name in find(cst.Name, value) for target in source.writes_of(name)]
    nodes = [value, *filter(None, earlier)]
    if any(re.search(r"""reduction\s*=\s*["']sum|size_average\s*=\s*False""", source.code(node)) for node in nodes):
        return True
    if names_in(value) & {"sum", "count_nonzero", "size", "shape", "len", *size_names}:
        return not find(cst.Divide, value)
    return any(names_in(node) & {"sum", "count_nonzero"} and not find(cst.Divide, node) for node in nodes)


def divisions_of(source: Source, total: cst.CSTNode) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """Each with its divisor."""
    for mention in source.mentions_of(total):
        below = mention
        for above in source.ancestors(mention):
            if (
                isinstance(above, cst.BinaryOperation)
                and isinstance(above.operator, cst.Divide)
                and above.left is below
            ):
                yield above, above.right
                break
            if (
                isinstance(above, cst.AugAssign)
                and isinstance(above.operator, cst.DivideAssign)
                and above.target is below
            ):
                yield above, above.value
                return  # it is a mean from here on
            below = above
