"""The value of a tool's argument that was written as bare text, where only its schema tells 1 from "1"."""

import ast
import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def read_argument(text: str, name: str, parameters: Any) -> Any:
    """`parameters` is the tool's JSON schema. Text that spells no other value stays a string, for the tool to judge."""
    types = set(_declared_types(_member(_member(parameters, "properties"), name), parameters))
    if types == {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except ValueError:
        return text
    if isinstance(value, str):  # a string is never written in quotes, so these belong to it
        return text
    if types and "string" not in types:
        return value
    kind = _TYPE_NAMES[type(value)]
    allowed = not types or kind in types or (kind == "integer" and "number" in types)
    return value if allowed and text == text.strip() else text


def _literal(text: str) -> Any:
    """Templates write a value as JSON, or as Python prints it."""
    try:
        return from_json(json.dumps(from_json(text), allow_nan=False))
    except ValueError:
        pass
    try:
        value = from_json(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:  # the last two are for deep nesting
        raise ValueError("no literal") from error
    if repr(value) != text and not text.startswith(("[", "{")):  # such as 0x1F or 1,2
        raise ValueError("not how Python prints a value")
    return value


def _declared_types(schema: Any, root: Any) -> Iterator[str]:
    """The schema is the client's, so any part of it may have any shape, and references may form a loop."""
    pending, followed = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        declared = schema.get("type")
        yield from (name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str))
        values = [*_items(schema, "enum"), *([schema["const"]] if "const" in schema else [])]
        yield from (_TYPE_NAMES.get(type(value), "string") for value in values)
        if schema.get("nullable"):
            yield "null"
        pending += [*_items(schema, "anyOf"), *_items(schema, "oneOf"), *_items(schema, "allOf")]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target = root
            for step in reference.split("/")[1:]:
                target = _member(target, step)
            pending.append(target)


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _items(schema: dict[str, Any], key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []
