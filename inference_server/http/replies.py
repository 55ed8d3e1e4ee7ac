"""What both endpoints share: from checked prompts to a whole reply or a stream of chunks."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, ClassVar

from inference_server.chat.reply_text import ReplyText
from inference_server.chat.tokenizer import Vocabulary
from inference_server.generation import ContextLengthExceeded, Generation, InvalidRequest, SamplingParams
from inference_server.http.requests import GenerationRequest
from inference_server.transport.client import InferenceClient

Json = dict[str, Any]
LOWEST_LOG_PROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell


class Choice(ABC):
    """Writes one sample in an endpoint's shape. A whole reply is written from a single piece."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening_chunk: ClassVar[Json | None] = None  # sent ahead of the first token

    def __init__(self, request: GenerationRequest, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self.vocabulary = vocabulary
        self.prompt = prompt
        self.generation = Generation()
        self._request = request

    @abstractmethod
    def whole(self, generation: Generation) -> Json: ...

    @abstractmethod
    def chunk(self, piece: Generation) -> Json: ...

    def record(self, piece: Generation) -> None:
        self.generation.extend(piece)
        self.generation.cached_tokens += piece.cached_tokens
        self.generation.prompt_log_probs += piece.prompt_log_probs

    def left_out(self, written: Json) -> Json:
        """What stop strings and parsers took from a whole reply. Rewards read it."""
        ids, fields = self.generation.token_ids, {}
        sampled = ReplyText(self.vocabulary, starts_text=True).push(ids, last=True)
        if sampled != (written["message"]["content"] if "message" in written else written["text"]):
            fields["sampled_text"] = sampled
        if found := [stop for stop in self._request.stop if stop in sampled]:  # a special token is no part of the text
            fields["stop_reason"] = min(found, key=sampled.index)
        return fields

    def token_fields(self, with_ids: bool) -> Json:
        """The fields beyond OpenAI's API, which are the record for training."""
        request, generation = self._request, self.generation
        fields: Json = {}
        if with_ids:
            fields["prompt_token_ids"] = self.prompt
            fields["generation_token_ids"] = generation.token_ids
            fields["generation_log_probs"] = generation.log_probs
            fields["weight_versions"] = generation.weight_versions
        if generation.routing:
            fields["expert_routing"] = base64.b64encode(generation.routing).decode()
        if request.return_kept_ids:
            fields["generation_kept_ids"] = generation.kept_ids
        if not request.skip_prompt_log_probs:
            fields["prompt_log_probs"] = generation.prompt_log_probs
        if request.return_raw_text:
            fields["raw_text"] = self.vocabulary.decode(self.prompt + generation.token_ids)
        if request.stream and with_ids:
            fields["generated_text"] = self.vocabulary.decode(generation.token_ids)
            fields["generated_length"] = len(generation.token_ids)
        return fields


@dataclass
class Job:
    """A request that is ready for the engine. `choices` holds `n` for each prompt in turn."""

    request: GenerationRequest
    prompts: list[list[int]]
    params: SamplingParams
    choices: Sequence[Choice]
    warnings: list[str] = field(default_factory=list)

    def check_fits(self, max_context: int) -> None:
        limit = self.params.max_tokens
        for prompt in self.prompts:
            if not prompt:
                raise InvalidRequest("the prompt has no tokens")
            if len(prompt) + (limit != 0) > max_context:
                raise _overflow(max_context, f"the prompt has {len(prompt)} tokens, which leaves no room for a reply")
            if len(prompt) + (limit or 0) > max_context and not self.request.clamp_max_tokens:
                raise _overflow(
                    max_context,
                    f"the prompt has {len(prompt)} tokens and `max_tokens` is {limit}; lower `max_tokens`, or set "
                    "`clamp_max_tokens`",
                )

    async def whole_reply(self, client: InferenceClient, model: str) -> Json:
        written: dict[int, Json] = {}
        async with aclosing(client.submit(self.prompts, self.params, self.request.n, stream=False)) as generations:
            async for generation in generations:
                choice = self.choices[generation.index]
                choice.record(generation)
                whole = choice.whole(generation)
                written[generation.index] = {"index": generation.index, **whole, **choice.left_out(whole)}
        choices = [written[index] for index in sorted(written)]
        return {**self._envelope(self.choices[0].whole_object, model), "choices": choices, "usage": self._usage()}

    async def chunks(self, client: InferenceClient, model: str) -> AsyncGenerator[Json]:
        envelope = self._envelope(self.choices[0].chunk_object, model)
        with_usage = self.request.stream_options.include_usage
        envelope |= {"usage": None} if with_usage else {}
        unsent: dict[int, Generation] = {}
        async with aclosing(client.submit(self.prompts, self.params, self.request.n, stream=True)) as pieces:
            async for piece in pieces:
                index, choice = piece.index, self.choices[piece.index]
                if choice.opening_chunk and not choice.generation.token_ids:
                    yield {**envelope, "choices": [{"index": index, **choice.opening_chunk}]}
                choice.record(piece)
                if unsent.setdefault(index, piece) is not piece:
                    unsent[index].extend(piece)
                if piece.finish_reason or len(unsent[index].token_ids) >= self.request.streaming_interval:
                    yield {**envelope, "choices": [{"index": index, **choice.chunk(unsent.pop(index))}]}
        if with_usage:
            yield {**envelope, "choices": [], "usage": self._usage()}

    def _envelope(self, kind: str, model: str) -> Json:
        identifier = f"{self.choices[0].id_prefix}-{uuid.uuid4().hex}"
        envelope: Json = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
        return envelope | ({"warnings": self.warnings} if self.warnings else {})

    def _usage(self) -> Json:
        prompt_tokens = sum(map(len, self.prompts))
        completion_tokens = sum(len(choice.generation.token_ids) for choice in self.choices)
        cached_tokens = sum(choice.generation.cached_tokens for choice in self.choices[:: self.request.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def refuse_hopeless_text(characters: int, vocabulary: Vocabulary, max_context: int) -> None:
    """Spares the tokenizer a text that could not fit even if all its tokens were the longest there is."""
    if characters > max_context * vocabulary.longest_token:
        raise _overflow(max_context, f"the prompt has {characters} characters, which cannot fit")


def _overflow(max_context: int, cause: str) -> ContextLengthExceeded:
    """Opens with OpenAI's words, by which LiteLLM and the agents built on it tell this error from others."""
    return ContextLengthExceeded(f"This model's maximum context length is {max_context} tokens. However, {cause}.")


def token_text(spelling: bytes) -> str:
    """Part of a character is written as OpenAI does, so that different tokens keep different names."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
