"""Splits a reply into reasoning, content and tool calls, as it streams. What is malformed stays text.

A whole reply is a stream of one piece, and the result never depends on where the pieces were cut.
"""

import json
from dataclasses import dataclass, field
from typing import Protocol

from pydantic_core import from_json

from inference_server.chat.reply_text import start_of_partial

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclass
class Reply:
    """A parsed reply, or a further piece of one."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ToolParser(Protocol):
    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]: ...


class ThinkParser:
    """A think block at the start of the reply, or one that the prompt has opened."""

    def __init__(self, opened_by_prompt: bool) -> None:
        self._undecided = True
        self._thinking = opened_by_prompt
        self._trim_start = opened_by_prompt
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Returns more reasoning and more content."""
        text, self._held = self._held + text, ""
        if self._undecided:
            start = text.lstrip()
            if start.startswith(THINK_OPEN):
                text, self._thinking, self._trim_start = start.removeprefix(THINK_OPEN), True, True
            elif THINK_OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            self._undecided = False
        reasoning = ""
        if self._thinking:
            reasoning, closed, text = self._trimmed(text).partition(THINK_CLOSE)
            if closed:
                self._thinking, self._trim_start = False, True
            elif not last:
                reasoning, self._held = _hold_back(reasoning, THINK_CLOSE)
            reasoning = reasoning.rstrip() if closed or last else reasoning
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trim_start:
            text = text.lstrip()
            self._trim_start = not text
        return text


class HermesToolParser:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times, as Hermes and Qwen write."""

    def __init__(self) -> None:
        self._held = ""
        self._after_call = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, content, calls = self._held + text, "", []
        while True:
            before, opened, rest = text.partition(CALL_OPEN)
            body, closed, rest = rest.partition(CALL_CLOSE)
            if not closed:
                break
            call = _read_call(body)
            self._after_call = call is not None
            content += before.rstrip() if call else before + opened + body + closed
            calls += [call] if call else []
            text = rest
        if last:
            return content + ("" if self._after_call and text.isspace() else text), calls
        ready = before.rstrip() if opened else _hold_back(text, CALL_OPEN)[0]
        self._held = text[len(ready) :]
        self._after_call &= not ready
        return content + ready, calls


class Llama3ToolParser:
    """A reply that is nothing but `{"name": ..., "parameters": {...}}`."""

    def __init__(self) -> None:
        self._held = ""
        self._plain_text = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, self._held = self._held + text, ""
        start = text.lstrip()
        tag = "<|python_tag|>"  # usually a special token, and then never seen here
        self._plain_text |= not tag.startswith(start) and start.removeprefix(tag).lstrip()[:1] not in ("", "{")
        if self._plain_text:
            return text, []
        if not last:
            self._held = text
            return "", []
        call = _read_call(start.removeprefix(tag), needs_arguments=True)
        return ("", [call]) if call else (text, [])


TOOL_PARSERS: dict[str, type[ToolParser]] = {"hermes": HermesToolParser, "llama3": Llama3ToolParser}


class ReplyParser:
    def __init__(self, think: ThinkParser | None, tools: ToolParser | None) -> None:
        self._think = think
        self._tools = tools

    def push(self, text: str, last: bool) -> Reply:
        reasoning, text = self._think.push(text, last) if self._think else ("", text)
        content, calls = self._tools.push(text, last) if self._tools else (text, [])
        return Reply(reasoning, content, calls)


def _hold_back(text: str, marker: str) -> tuple[str, str]:
    """Splits off the end that may turn out to be `marker`, with the whitespace that would then be trimmed."""
    ready = text[: start_of_partial(text, marker)].rstrip()
    return ready, text[len(ready) :]


def _read_call(text: str, needs_arguments: bool = False) -> ToolCall | None:
    try:
        call = from_json(text.strip(), allow_inf_nan=False)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return None
        arguments = call.get("arguments", call.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments = from_json(arguments, allow_inf_nan=False)
        if not isinstance(arguments, dict):
            return None
        return ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except ValueError:
        return None
