"""Notices a tool call that came back as text, so that a client can tell it from an answer."""

import re

from inference_server.chat.parsers import TOOL_PARSERS

_LLAMA_CALL = re.compile(r'<\|python_tag\|>|^\s*\{\s*"name"\s*:')
_JSON_RULE = "It must be valid JSON, with the tool's name and its arguments."
_TAG_RULE = "It must close each <parameter>, then <function> and <tool_call>."


def broken_rule(content: str, tool_parser: str | None) -> str | None:
    """What to tell the model, if the content that the parser left opens a call in any known format."""
    openers = [opener for parser in TOOL_PARSERS.values() if (opener := getattr(parser, "opener", None))]
    if not any(opener in content for opener in openers) and not _LLAMA_CALL.search(content):
        return None
    writes_tags = tool_parser == "qwen3_coder" if tool_parser else "<function=" in content
    return _TAG_RULE if writes_tags else _JSON_RULE
