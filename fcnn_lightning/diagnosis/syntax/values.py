"""Following an argument back to the numbers that it comes from: constants, defaults and argparse options."""

from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from .source import Source, argument, find, name_of, number_of, text_of

REPORTING = ("print", "format", "log", "log_dict", "info", "debug")


@dataclass
class Origins:
    numbers: list[cst.CSTNode] = field(default_factory=list)  # the literals that can reach the argument
    steps: list[cst.CSTNode] = field(default_factory=list)  # the variables that they pass through
    options: list[cst.Call] = field(default_factory=list)  # add_argument calls among them
    is_complete: bool = True  # nothing else can reach it, such as a computed or an imported value

    @property
    def names(self) -> set[str]:
        return {name_of(step) for step in self.steps}


def origins_of(source: Source, expression: cst.CSTNode) -> Origins:
    origins, waiting = Origins(), [expression]
    while waiting:
        node = waiting.pop()
        if node in origins.numbers or node in origins.steps or node in origins.options:
            continue
        if number_of(node) is not None:
            origins.numbers.append(node)
        elif isinstance(node, cst.Call) and name_of(node) == "add_argument":
            origins.options.append(node)
            default = argument(node, "default")
            origins.is_complete &= default is not None
            waiting += [default.value] if default else []
        elif isinstance(node, cst.IfExp):  # 256 if has_gpu else 64
            waiting += [node.body, node.orelse]
        elif isinstance(node, cst.Name | cst.Attribute | cst.Subscript) and name_of(node):
            origins.steps.append(node)
            values = values_of_variable(source, node) if isinstance(node, cst.Name) else values_of_field(source, node)
            origins.is_complete &= bool(values) and None not in values
            waiting += [value for value in values if value]
        else:
            origins.is_complete = False
    return origins


def batch_size_given(source: Source, loader: cst.Call) -> cst.BaseExpression | None:
    """Also by way of a dict, as in `options = {"batch_size": 4}` and `DataLoader(data, **options)`."""
    if given := argument(loader, "batch_size", 1):
        return given.value
    values: list[cst.BaseExpression] = []
    for unpacked in (given.value for given in loader.args if given.star == "**"):
        for options in filter(None, map(source.value_written, source.writes_of(unpacked))):
            values += [entry.value for entry in find(cst.DictElement, options) if text_of(entry.key) == "batch_size"]
            values += [entry.value for entry in find(cst.Arg, options) if name_of(entry.keyword) == "batch_size"]
    return values[0] if len(values) == 1 else None


def values_of_variable(source: Source, name: cst.Name) -> list[cst.CSTNode | None]:
    """None stands for a value that cannot be told."""
    values: list[cst.CSTNode | None] = []
    for target in source.writes_of(name):
        parent = source.parents[target]
        values += (
            values_of_parameter(source, parent) if isinstance(parent, cst.Param) else [source.value_written(target)]
        )
    return values


def values_of_parameter(source: Source, parameter: cst.Param) -> list[cst.CSTNode | None]:
    function, name = source.enclosing(parameter, cst.FunctionDef), parameter.name.value
    if function is None:
        return [None]
    in_order = source.parameters_of(function)
    position = in_order.index(parameter) if parameter in in_order else None
    values: list[cst.CSTNode | None] = []
    for call in source.callers_of(function):
        if given := argument(call, name, position):
            values.append(given.value)
        elif any(given.star for given in call.args):  # as in main(**vars(parser.parse_args()))
            settings = [*options_named(source, name), *entries_named(source, name)]
            values += [*settings, *filter(None, [parameter.default])] if settings else [None]
        else:
            values.append(parameter.default)
    return values or [parameter.default]


def values_of_field(source: Source, node: cst.Attribute | cst.Subscript) -> list[cst.CSTNode | None]:
    """Of `args.lr`, `self.lr`, `self.hparams.lr`, `Config.lr` or `config["lr"]`."""
    name, owner = name_of(node), name_of(node.value)
    assigned: list[cst.CSTNode | None] = [source.value_written(target) for target in source.writes_of(node)]
    if owner == "self" and assigned:
        return assigned
    if owner == "hparams":
        parameters = [parameter for parameter in source.all(cst.Param) if parameter.name.value == name]
        own_class = source.enclosing(node, cst.ClassDef)
        parameters = [parameter for parameter in parameters if source.enclosing(parameter, cst.ClassDef) is own_class]
        if parameters:
            return [value for parameter in parameters for value in values_of_parameter(source, parameter)]
    options = options_named(source, name)
    if options and isinstance(node, cst.Attribute):
        return [*assigned, *options]
    return [*assigned, *options, *entries_named(source, name)]


def options_named(source: Source, name: str) -> list[cst.Call]:
    def destination(option: cst.Call) -> str:
        if given := argument(option, "dest"):
            return text_of(given.value)
        flags = flags_of(option)
        chosen = next((flag for flag in flags if flag.startswith("--")), flags[0] if flags else "")
        return chosen.lstrip("-").replace("-", "_")

    return [option for option in source.calls_of("add_argument") if destination(option) == name]


def flags_of(option: cst.Call) -> list[str]:
    return [text_of(given.value) for given in option.args if not given.keyword]


def entries_named(source: Source, name: str) -> list[cst.CSTNode]:
    """In a dict, a namespace or the body of a class."""
    values: list[cst.CSTNode | None] = [item.value for item in source.all(cst.DictElement) if text_of(item.key) == name]
    makers = ["dict", "Namespace", "SimpleNamespace"]
    for target in source.all(cst.Name):
        if target.value == name and source.is_written(target):
            owner = source.enclosing(target, cst.ClassDef)
            if owner and not source.enclosing(target, cst.FunctionDef):
                values.append(source.value_written(target))
                makers.append(owner.name.value)
    given = [argument(call, name) for maker in makers for call in source.calls_of(maker)]
    return [*filter(None, values), *(each.value for each in given if each)]


def other_uses(source: Source, origins: Origins) -> list[cst.CSTNode]:
    """Where else the variables are read, other than to be printed."""

    def is_reported(node: cst.CSTNode) -> bool:
        above = source.ancestors(node)
        return any(
            isinstance(a, cst.FormattedString) or (isinstance(a, cst.Call) and name_of(a) in REPORTING) for a in above
        )

    names = origins.names
    reads = [node for node in source.nodes if not isinstance(node, cst.Call) and name_of(node) in names]
    return [node for node in reads if source.is_read(node) and node not in origins.steps and not is_reported(node)]


def value_of(source: Source, expression: cst.CSTNode, variables: dict[str, Any]) -> Any:
    """What an argument of a call that has not run will be, or None. `variables` are those of the running functions."""
    origins = origins_of(source, expression)
    if not origins.options and origins.is_complete:
        numbers = {number_of(node) for node in origins.numbers}
        if len(numbers) == 1:
            return numbers.pop()
    for step in origins.steps:
        if (value := looked_up(step, variables)) is not None:
            return value
    return None


def looked_up(node: cst.CSTNode, variables: dict[str, Any]) -> Any:
    if isinstance(node, cst.Attribute | cst.Subscript):
        owner = looked_up(node.value, variables)
        return owner.get(name_of(node)) if isinstance(owner, dict) else getattr(owner, name_of(node), None)
    return variables.get(node.value) if isinstance(node, cst.Name) else None
