"""Finding and reading YAML files as people write them."""

import codecs
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

PACKAGE = Path(__file__).parents[1]
PRESETS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"  # wheel or checkout


class Loader(yaml.SafeLoader):
    """Safe YAML without its surprises: 1e-3 is a number, 010 is ten, 1:30 is text, and no key comes twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = [key.value for key, _ in node.value]
        for n, (key, _) in enumerate(node.value):
            if key.value in names[:n]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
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
        raw = path.read_bytes()
        encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = raw.decode(encoding, errors="replace").replace("\xa0", " ").expandtabs(2)
        content = yaml.load(text, Loader)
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
