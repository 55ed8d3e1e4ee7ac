"""YAML as people mean it, with the line of every key."""

import re
from pathlib import Path
from typing import Any

import yaml

Location = tuple[str | int, ...]
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000

# The scalars of YAML 1.2, and yes/no. PyYAML's own 1.1 rules make text of `2e-5` and numbers of `010` and `12:30`.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?[0-9][0-9_]*",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012 (PyYAML's own way to start afresh)


class _Dumper(yaml.SafeDumper):
    pass


for _tag, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def read_yaml(path: Path) -> tuple[Any, dict[Location, int]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is over {MAX_BYTES} bytes, which is too large for a config")
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # what older Windows editors save
    if "\xa0" in text and not _keys_are_clean(text):
        # Text copied from a web page is laid out with no-break spaces, which YAML takes for letters.
        text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,{-])\xa0|[ \xa0]+(?=#|$)", lambda spaces: " " * len(spaces[0]), text)
    return parse_yaml(text, str(path))


def _keys_are_clean(text: str) -> bool:
    try:
        keys = parse_yaml(text, "")[1]
    except ValueError:
        return False
    return bool(keys) and not any("\xa0" in str(key[-1]) for key in keys)


def parse_yaml(text: str, source: str) -> tuple[Any, dict[Location, int]]:
    lines: dict[Location, int] = {}
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, lines
        _record_lines(root, (), lines)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"{source}{line}: {error.problem}{hint}") from error
    except (yaml.YAMLError, RecursionError, KeyError) as error:
        raise ValueError(f"{source} is not readable YAML: {error}") from error


def format_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _record_lines(node: yaml.Node, location: Location, lines: dict[Location, int]) -> None:
    if len(location) > MAX_DEPTH or len(lines) > MAX_VALUES:
        problem = f"more than {MAX_DEPTH} levels or {MAX_VALUES} values"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, start, child in children:
        if (*location, name) in lines:
            problem = f"{name} is already set on line {lines[*location, name]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start.start_mark)
        lines[*location, name] = start.start_mark.line + 1
        _record_lines(child, (*location, name), lines)
