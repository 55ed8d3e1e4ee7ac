"""From a row to the prompt of a single-turn task."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollout.config import EnvironmentConfig
from rollout.trajectory import Message, Row

# Only {name} is a column, so the braces of LaTeX and JSON need no escaping. {{name}} stands for the text {name}.
_PLACEHOLDER = re.compile(r"\{(\{(?:[^\W\d][\w -]*)?\})\}|(\\[a-zA-Z]+)?\{([^\W\d][\w -]*)\}")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # left by programs that cut text inside an emoji
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Prompter:
    def __init__(self, config: EnvironmentConfig) -> None:
        self._template, self._field, self._chat = config.prompt_template, config.prompt_field, config.chat
        self.columns: tuple[str, ...] = (self._field,)
        if self._template is None:
            return
        used = [match for match in _PLACEHOLDER.finditer(self._template) if match[3]]
        self.columns = tuple(match[3] for match in used)
        if not used:
            raise ValueError(f"{config.name}: `prompt_template` names no column; write one as {{question}}")
        if latex := next((match for match in used if match[2]), None):  # \boxed{answer} would give the answer away
            raise ValueError(f"{config.name}: `prompt_template` has {latex[0]}; double its braces if it is LaTeX")

    def prompt(self, row: Row) -> str | list[Message]:
        if self._template is not None:
            return _PLACEHOLDER.sub(lambda match: match[1] or str(_filled(row, match[3])), self._template)
        value = _filled(row, self._field)
        if isinstance(value, str) and self._chat and _MESSAGES_AS_TEXT.match(value):
            value = _parse_cell(value)
        if isinstance(value, (str, int, float)):
            return str(value)
        if not self._chat:
            raise ValueError(f"with `chat: false`, {self._field!r} must be text, not {value!r:.80}")
        messages = as_messages(value)
        if messages[-1]["role"] == "assistant":
            raise ValueError(f"{self._field!r} ends with an assistant message, so it would show the model its answer")
        return messages


def as_messages(value: object) -> list[Message]:
    """Text stands for one user message."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, Sequence) or not value or not all(map(_is_message, value)):
        raise ValueError(f"expected text or a list of messages, each with `role` and `content`, not {value!r:.120}")
    # Arrow gives every message the keys of all the others, as None.
    return [{key: item for key, item in message.items() if item is not None} for message in value]


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    if system_prompt is None or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or value.get("role") not in _ROLES:
        return False
    return isinstance(value.get("content"), str | list) or bool(value.get("tool_calls"))


def _filled(row: Row, column: str) -> Any:
    if column not in row:
        raise ValueError(f"there is no column {column!r}; columns found: {', '.join(row)}")
    value = row[column]
    if value is None or value != value or (isinstance(value, str) and not value.strip()):  # NaN is pandas' blank
        raise ValueError(f"{column!r} is empty")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        raise ValueError(f"{column!r} has {half[0]!a}, which is half of a character and cannot be tokenized")
    return value


def _parse_cell(text: str) -> Any:
    """A CSV cell holds messages as JSON, or as Python's repr if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text.strip())
    raise ValueError(f"the prompt starts like a list of messages and is not valid JSON: {text!r:.80}")
