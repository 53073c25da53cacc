"""The edits to a script, collected first and then made together. Whatever they do not touch stays as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import libcst as cst

from ..syntax.source import Source, argument, number_of
from ..syntax.values import Origins, flags_of, origins_of, other_uses

Edit = Callable[[Any], Any]  # gets a node whose children have been edited already
NO_SPACES = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class Unsafe(Exception):
    """A change cannot be made with confidence. The message says why."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass(frozen=True)
class Note:
    """Something for the user to do or to check."""

    text: str
    line: str | None = None
    code: str | None = None


class Draft:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.edits: list[tuple[cst.CSTNode, Edit]] = []
        self.imports: list[str] = []  # from fcnn_lightning
        self.flags: list[str] = []  # of the options whose defaults are changed
        self.made: list[str] = []  # the changes, in words
        self.notes: list[Note] = []

    @contextmanager
    def all_or_nothing(self, what: str, code: str | None = None) -> Iterator[None]:
        """If any part of a change is Unsafe, take back the others, and leave a note."""
        lists: list[list[Any]] = [self.edits, self.imports, self.flags, self.made, self.notes]
        lengths = [len(items) for items in lists]
        try:
            yield
        except Unsafe as unsafe:
            for items, length in zip(lists, lengths):
                del items[length:]
            self.notes.append(Note(f"{what} Not done, because {unsafe}.", unsafe.line, code))

    def unsafe(self, reason: str, node: cst.CSTNode) -> Unsafe:
        return Unsafe(reason, self.source.line(node))

    def note(self, text: str, node: cst.CSTNode) -> None:
        self.notes.append(Note(text, self.source.line(node)))

    def edit(self, node: cst.CSTNode, edit: Edit) -> None:
        self.edits.append((node, edit))

    def is_edited(self, node: cst.CSTNode) -> bool:
        return any(edited is node for edited, _ in self.edits)

    def replace(self, node: cst.CSTNode, code: object) -> None:
        self.edit(node, lambda _: cst.parse_expression(str(code)))

    def use(self, name: str) -> str:
        """Import a name of this package, and return how to write it."""
        is_imported = f" {name}" in "".join(map(self.source.code, self.imports_of_package()))
        is_taken = any(node.value == name for node in self.source.all(cst.Name))
        if is_taken and not is_imported:
            raise Unsafe(f"the script has something of its own called {name}")
        if not is_imported:
            self.imports.append(name)
        return name

    def imports_of_package(self) -> list[cst.ImportFrom]:
        imports = self.source.all(cst.ImportFrom)
        return [node for node in imports if node.module and self.source.code(node.module) == "fcnn_lightning"]

    def set_origins(self, origins: Origins, old: float, new: object) -> bool:
        """Change the constants and defaults behind a value, if they are known to be all that is behind it."""
        defaults = [given.value for option in origins.options if (given := argument(option, "default"))]
        # The old value need not be among them if it came from the command line.
        numbers = [node for node in origins.numbers if number_of(node) == old or [node] == defaults]
        if not origins.is_complete or not numbers:
            return False
        for node in numbers:
            self.replace(node, new)
        self.flags += [flag for option in origins.options for flag in flags_of(option)]
        return True

    def set_here(self, call: cst.Call, keyword: str, position: int | None, new: object) -> None:
        """Write the value into the call itself."""
        if given := argument(call, keyword, position):
            if number_of(given.value) is None:
                self.note(f"{keyword} is now {new} here, and no longer follows {self.source.code(given.value)}.", given)
            self.replace(given.value, new)
        elif any(given.star for given in call.args):
            raise self.unsafe(f"{keyword} may be among the arguments that are unpacked with *", call)
        else:
            self.edit(call, lambda edited: with_keyword(edited, keyword, new))

    def set_argument(self, call: cst.Call, keyword: str, position: int | None, old: float, new: object) -> None:
        """Where the value comes from if nothing else uses it, and otherwise in the call."""
        if given := argument(call, keyword, position):
            origins = origins_of(self.source, given.value)
            if not other_uses(self.source, origins) and self.set_origins(origins, old, new):
                return
        self.set_here(call, keyword, position, new)

    def text(self) -> str:
        module = self.source.module.visit(Editor(self.edits))
        return with_import(module, sorted(set(self.imports))).code if self.imports else module.code


class Editor(cst.CSTTransformer):
    def __init__(self, edits: list[tuple[cst.CSTNode, Edit]]) -> None:
        self.edits = edits

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for node, edit in self.edits:
            if node is original_node:
                updated_node = edit(updated_node)
        return updated_node


def with_keyword(call: cst.Call, keyword: str, value: object) -> cst.Call:
    """On a line of its own, if the other arguments have theirs."""
    new = cst.Arg(cst.parse_expression(str(value)), cst.Name(keyword), NO_SPACES)
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    between = others[-1].comma if others else cst.Comma(whitespace_after=call.whitespace_before_args)
    gap = between.whitespace_after if isinstance(between, cst.Comma) else None
    ending = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if isinstance(gap, cst.ParenthesizedWhitespace):
        gap = cst.ParenthesizedWhitespace(indent=gap.indent, last_line=gap.last_line)
        if isinstance(ending, cst.ParenthesizedWhitespace):  # a comment stays with its argument
            gap = gap.with_changes(first_line=ending.first_line)
            ending = ending.with_changes(first_line=cst.TrailingWhitespace())
    else:
        gap = cst.SimpleWhitespace(" ")
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(whitespace_after=ending))
    else:
        new = new.with_changes(whitespace_after_arg=ending)
    last = last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*others, last, new])


def with_import(module: cst.Module, names: list[str]) -> cst.Module:
    """After the imports at the top, or after the first that the script has: what comes before may set up torch."""

    def is_import(statement: cst.CSTNode) -> bool:
        return isinstance(statement, cst.SimpleStatementLine) and isinstance(
            statement.body[0], cst.Import | cst.ImportFrom
        )

    body = list(module.body)
    imports = [index for index, statement in enumerate(body) if is_import(statement)]
    of_torch = [
        index for index in imports if any(word in module.code_for_node(body[index]) for word in ("torch", "lightning"))
    ]
    place = next(iter(of_torch or imports), 1 if module.get_docstring() else 0)
    while place in imports:
        place += 1
    body.insert(place, cst.parse_statement(f"from fcnn_lightning import {', '.join(names)}"))
    return module.with_changes(body=body)
