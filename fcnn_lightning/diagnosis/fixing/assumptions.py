"""Code that counts on the size of its batches, and would crash or print a wrong figure with larger ones."""

import re
from collections.abc import Iterator

import libcst as cst

from ..syntax.loops import Loop
from ..syntax.source import Source, calls_in, find, name_of, names_in, number_of, walk
from .totals import Objection, additions_in, is_counter

REDUCING = {"sum", "mean", "count_nonzero", "norm", "size", "shape", "len"}
PER_SAMPLE = {"argmax", "max", "topk", "eq"}
LOSS = re.compile(r"loss|criterion|cost|entropy|acc", re.IGNORECASE)


def assumptions_of(source: Source, loop: Loop, size: int) -> Iterator[Objection]:
    for call in [call for part in loop.parts for call in calls_in(part, "range")]:
        if len(call.args) == 1 and number_of(call.args[0].value) == size:
            yield call, f"goes through exactly {size} sample(s) of each batch"
    if size > 1:
        for addition in additions_in(source, loop):
            if number_of(addition.value) == size:
                yield addition.node, f"counts {size} samples for each batch"
    else:
        yield from single_samples(source, loop)
    if not loop.trains:
        for leaving in find(cst.Break, loop.node):
            if source.enclosing(leaving, cst.For) is loop.node:
                yield leaving, "stops after a number of batches"


def single_samples(source: Source, loop: Loop) -> Iterator[Objection]:
    for node in (node for part in loop.parts for node in walk(part)):
        if isinstance(node, cst.Call) and takes_one_sample(source, node, loop):
            yield node, "takes a batch to be one sample"
        elif isinstance(node, cst.Subscript) and is_first_sample(node, loop):
            yield node, "looks only at the first sample of a batch"
        elif isinstance(node, cst.If | cst.IfExp) and names_in(node.test) & loop.batch_names:
            yield node, "decides by one sample's value"
    for addition in additions_in(source, loop):
        # confusion[label, guess] += 1 counts each cell once, however many samples of the batch fall into it
        is_tally = isinstance(addition.total, cst.Subscript) and not name_of(addition.total)
        is_unreduced = isinstance(addition.value, cst.Comparison)
        if is_unreduced or (is_tally and is_counter(source, addition, loop)):
            yield addition.node, "takes a batch to be one sample"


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
    shapes = [given for call in calls_in(value, "view", "reshape") for given in call.args]
    nodes = [node for node in walk(value) if not source.is_within(node, *shapes)]
    operations = {name_of(node) for node in nodes if isinstance(node, cst.Call | cst.Attribute)}
    if operations & REDUCING or any(LOSS.search(name_of(node)) for node in nodes):
        return True
    if operations & PER_SAMPLE or find(cst.Comparison, value):
        return False
    earlier = [source.value_written(target) for name in find(cst.Name, value) for target in source.writes_of(name)]
    return depth > 0 and any(is_reduced(source, each, depth - 1) for each in earlier if each)
