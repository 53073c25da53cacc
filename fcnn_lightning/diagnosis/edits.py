"""The user's own lines, rewritten as they should read."""

import ast
from contextlib import suppress
from dataclasses import replace

from .measurements import Measurements

SECOND_ARGUMENTS = ("batch_size", "lr")  # which are often given by position


def source_of(line: str) -> str:
    return line.split(": ", 1)[-1]


def call_in(m: Measurements, what: str) -> tuple[ast.Module, ast.Call] | None:
    """The line that makes the loader or the optimizer, if that is a whole statement."""
    name, source = "DataLoader" if what == "loader" else m.optimizer or "", source_of(m.lines.get(what, ""))
    with suppress(SyntaxError, StopIteration):
        tree = ast.parse(source + " ..." * source.endswith(":"))
        return tree, next(n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(name))
    return None


def spelled(tree: ast.Module) -> str:
    return ast.unparse(tree).removesuffix("\n    ...")


def with_argument(m: Measurements, what: str, name: str, value: object) -> str:
    if not (found := call_in(m, what)):
        made = m.optimizer if what == "optimizer" else "DataLoader" if m.workers is not None else None
        return f"{made}(..., {name}={value})" if made else f"{name} = {value}"
    (tree, call), new = found, ast.Name(str(value))
    if name in SECOND_ARGUMENTS and len(call.args) > 1:
        call.args[1] = new
    elif keyword := next((keyword for keyword in call.keywords if keyword.arg == name), None):
        keyword.value = new
    elif name in SECOND_ARGUMENTS and any(keyword.arg is None for keyword in call.keywords):
        return f"{name} = {value}  # among the arguments that are unpacked with **"
    else:
        call.keywords.append(ast.keyword(name, new))
    return spelled(tree)


def made_resident(m: Measurements) -> str:
    line, device = "loader = resident(loader)", ', "cpu"' * bool(m.gpu and m.device == "cpu")
    if found := call_in(m, "loader"):
        whole, call = spelled(found[0]), ast.unparse(found[1])
        line = whole.replace(call, f"resident({call}{device})")
        if isinstance(found[0].body[0], ast.For):  # made anew in each epoch, it would also be read anew
            line = f"loader = resident({call}{device})  # before the epochs\n{whole.replace(call, 'loader')}"
    return f"from fcnn_lightning import resident\n{line}"


def after_pasting(m: Measurements, code: str) -> Measurements:
    """With the loader's and the optimizer's lines as this code leaves them."""
    for what in ("loader", "optimizer"):
        for line in code.splitlines() if call_in(m, what) else ():
            if call_in(pasted := replace(m, lines=m.lines | {what: f": {line}"}), what):
                m = pasted
    return m
