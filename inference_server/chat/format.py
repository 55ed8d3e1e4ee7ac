"""How one model spells a conversation: its vocabulary, its template, and the parsers that suit it."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from inference_server.chat.messages import Message
from inference_server.chat.parsers import CALL_OPEN, THINK_CLOSE, THINK_OPEN, TOOL_PARSERS, ReplyParser, ThinkParser
from inference_server.chat.template import ChatTemplate, TemplateOptions
from inference_server.chat.tokenizer import Vocabulary, declared_end_ids, load_tokenizer
from inference_server.config import InferenceConfig
from inference_server.generation import InvalidRequest
from inference_server.token_ids import as_token_ids

_PROBE = "Probe"
_PROBE_CHAT = [Message(role="user", content="a"), Message(role="assistant", content=_PROBE)]
_PROBE_CHAT += [Message(role="user", content="b")]


@dataclass(frozen=True)
class ChatFormat:
    vocabulary: Vocabulary
    template: ChatTemplate | None
    tool_parser: str | None
    parses_reasoning: bool

    @classmethod
    def load(cls, model_folder: Path, config: InferenceConfig) -> Self:
        tokenizer = load_tokenizer(model_folder, config.tokenizer, config.trust_remote_code)
        template = _find_template(tokenizer, config)
        source = template.source if template else ""
        end_ids = declared_end_ids(model_folder, tokenizer) | _end_of_turn(tokenizer, template)
        detected = "hermes" if CALL_OPEN in source else "llama3" if '"parameters": ' in source else None
        thinks = THINK_OPEN in source or THINK_CLOSE in source
        return cls(
            Vocabulary(tokenizer, end_ids),
            template,
            tool_parser={"auto": detected, "none": None}.get(config.tool_parser, config.tool_parser),
            parses_reasoning=thinks if config.reasoning_parser == "auto" else config.reasoning_parser == "think",
        )

    def reply_parser(self, prompt: Sequence[int], with_tools: bool) -> ReplyParser:
        opened = self.vocabulary.decode(prompt[-16:]).rstrip().endswith(THINK_OPEN)
        return ReplyParser(
            ThinkParser(opened) if self.parses_reasoning else None,
            TOOL_PARSERS[self.tool_parser]() if with_tools and self.tool_parser else None,
        )


def _find_template(tokenizer: Any, config: InferenceConfig) -> ChatTemplate | None:
    own = getattr(tokenizer, "chat_template", None)
    sources = config.chat_template.read_text(encoding="utf-8-sig") if config.chat_template else own
    template = ChatTemplate(tokenizer, sources or "", config.template_date or datetime.date.today())
    if not sources:
        try:  # a custom tokenizer may render chats in code
            template.token_ids(_PROBE_CHAT, TemplateOptions())
        except InvalidRequest:
            return None
    return template


def _end_of_turn(tokenizer: Any, template: ChatTemplate | None) -> set[int]:
    """The special token with which the template closes a reply. Base models often declare it nowhere else."""
    try:
        text = template.text(_PROBE_CHAT, TemplateOptions()) if template else ""
    except InvalidRequest:  # the self-test reports a template that cannot render at all
        return set()
    after_reply = text.rpartition(_PROBE)[2].lstrip() if isinstance(text, str) else ""
    added = tokenizer.added_tokens_decoder
    return {
        token
        for token in as_token_ids(tokenizer.encode(after_reply, add_special_tokens=False))[:2]
        if token in added and added[token].special and after_reply.startswith(added[token].content)
    }
