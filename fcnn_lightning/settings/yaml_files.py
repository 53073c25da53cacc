"""Finding and reading YAML files as people write them."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..storage import as_text

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**22, 25_000, 30
PACKAGE = Path(__file__).parents[1]
PRESETS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"  # wheel or checkout


class Loader(yaml.SafeLoader):
    """Safe YAML without its surprises: 1e-3 is a number, 010 is ten, 1:30 is text, and no key comes twice."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.count = 0  # of values, with every alias spelled out
        self.sizes: dict[int, int] = {}
        self.trail: list[Any] = []  # the keys that lead here

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse what would take minutes or overflow the stack, as it is read."""
        event, before = self.peek_event(), self.count
        self.trail.append(index)
        if len(self.trail) > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self.count += self.sizes.get(id(node), MAX_VALUES) if isinstance(event, yaml.AliasEvent) else 1
        if self.count > MAX_VALUES:
            key = next((f" in {key.value}" for key in self.trail if isinstance(key, yaml.ScalarNode)), "")
            problem = f"too many values{key}: the limit is {MAX_VALUES:,}, counting what anchors repeat"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        self.sizes.setdefault(id(node), self.count - before)
        self.trail.pop()
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = set()
        for key, _ in node.value:
            if (name := str(key.value)) in names:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            names.add(name)
        return super().construct_mapping(node, deep)


INT, FLOAT, DATE = (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))
Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (INT, FLOAT, DATE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_implicit_resolver(INT, re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
Loader.add_implicit_resolver(
    FLOAT, re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)$"), list("-+.0123456789")
)
Loader.add_constructor(INT, lambda _, node: int(node.value))


def find_config(name: str | Path, presets: Path = PRESETS) -> Path:
    """A file, or else a preset: `a100`, and `configs/a100.yaml` too, work from any folder."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    preset = presets / f"{path.stem}.yaml"
    if preset.is_file() and path.parent in (Path(), presets.relative_to(PRESETS.parent)):
        return preset
    known = ", ".join(sorted(file.stem for file in presets.glob("*.yaml")))
    raise InputError(f"{name} is neither a file nor a preset ({known})")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(raw := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise yaml.MarkedYAMLError(problem=f"it is larger than the limit of {MAX_BYTES:,} bytes")
        content = yaml.load(as_text(raw).replace("\xa0", " ").expandtabs(2), Loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{where}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not YAML text: {str(error).splitlines()[0]}") from error
    if not isinstance(content, dict):
        found = "nothing" if content is None else repr(content)[:60]
        raise InputError(f"{path} holds {found}; expected lines of `key: value`")
    return content


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`{"model": {"lr": 1}}` as `{"model.lr": 1}`. Values inside a section stay whole."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = key in ("trainer", "model", "data") and isinstance(value, Mapping | None)
        for name, item in ({f"{key}.{k}": v for k, v in (value or {}).items()} if is_section else {key: value}).items():
            if name in flat:
                raise InputError(f"{name} is given twice")
            flat[str(name)] = item
    return flat
