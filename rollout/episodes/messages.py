"""What the recorder needs of the messages that the user's code makes. The server checks the rest."""

import json
from typing import Any

from pydantic import BaseModel, ValidationError

from rollout.rows import Message


class _Part(BaseModel):
    text: str = ""


class _Function(BaseModel):
    name: str


class _ToolCall(BaseModel):
    function: _Function


class MessageShape(BaseModel):
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}"


def storable(messages: list[Message]) -> list[Message]:
    """A copy that JSON, UTF-8 and msgpack can all hold. Half a character, as `os.fsdecode` makes, becomes U+FFFD."""
    text = json.dumps(messages, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(text, parse_constant=str, parse_int=_small_int)


def _small_int(digits: str) -> Any:
    return number if -(2**63) <= (number := int(digits)) < 2**64 else digits
