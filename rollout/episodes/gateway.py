"""The OpenAI-style address that agents call. Each episode has its own path and key on one loopback port."""

import asyncio
import importlib
import json
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from hypercorn.asyncio import serve
from hypercorn.config import Config
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from quart import Quart, Response, request

from rollout.endpoint import EndpointError, RequestRefused
from rollout.episodes.recorder import LimitReached, Recorder
from rollout.health import Health

# The trainer must know the distribution that each token came from, so an agent cannot change it.
_SET_BY_THE_RUN = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("logit_bias", "frequency_penalty", "presence_penalty", "repetition_penalty"),
)


class _Part(BaseModel):
    text: str = ""


class _Function(BaseModel):
    name: str


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Request(BaseModel):
    """The fields that are read on the way through. The server checks the rest."""

    model_config = ConfigDict(strict=True)

    messages: list[_Message] | None = Field(None, min_length=1)
    prompt: str | None = None
    n: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Line:
    """One episode's connection."""

    base_url: str
    api_key: str
    recorder: Recorder
    health: Health
    broken: asyncio.Future[EndpointError]
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    def __init__(self, model: str) -> None:
        self._model = model
        self._lines: dict[str, Line] = {}
        self._stopping = asyncio.Event()

    async def __aenter__(self) -> Self:
        app = Quart(__name__)
        app.config.update(RESPONSE_TIMEOUT=None, BODY_TIMEOUT=None)
        app.add_url_rule("/episodes/<episode>/v1/<path:route>", view_func=self._handle, methods=["GET", "POST"])
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = Config()
        config.bind, config.backlog = [f"fd://{listener.detach()}"], 4096
        config.errorlog, config.graceful_timeout = logging.getLogger(__name__), 2
        config.keep_alive_timeout = 3600  # closing an idle socket races with an agent that reuses it
        self._server = asyncio.create_task(serve(app, config, shutdown_trigger=self._stopping.wait))
        _bypass_proxies_for_loopback()
        await asyncio.to_thread(importlib.import_module, "openai")  # now, and not in the first episode's time
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        await self._server

    @asynccontextmanager
    async def admit(self, recorder: Recorder, health: Health) -> AsyncIterator[Line]:
        episode, broken = secrets.token_hex(8), asyncio.get_running_loop().create_future()
        line = Line(f"{self._origin}/episodes/{episode}/v1", secrets.token_hex(16), recorder, health, broken)
        self._lines[episode] = line
        try:
            yield line
        finally:
            del self._lines[episode]
            for call in line.calls:  # the agent did not wait for these, so they earned nothing
                call.cancel()

    async def _handle(self, episode: str, route: str) -> Response:
        data, line = await request.get_data(), self._lines.get(episode)
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if line is None or not secrets.compare_digest(key.encode(), line.api_key.encode()):
            return _error(401, "This key does not belong to a running episode.", "invalid_api_key")
        if route == "models":
            model = {"id": self._model, "object": "model", "created": 0, "owned_by": "megatron-rl"}
            return _json({"object": "list", "data": [model]})
        if route not in ("chat/completions", "completions"):
            return _error(404, f"/{route} is not served: use chat completions.", "not_found")
        try:
            fields = _Request.model_validate_json(data)
        except ValidationError as error:
            fault = error.errors()[0]
            return _error(400, f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}", "invalid_request")
        if getattr(fields, needed := "prompt" if route == "completions" else "messages") is None:
            return _error(400, f"`{needed}` is required.", "invalid_request")
        call = asyncio.current_task()
        assert call is not None
        line.calls.add(call)
        try:
            return await _forward(line, json.loads(data), fields)
        finally:
            line.calls.discard(call)


async def _forward(line: Line, body: dict[str, Any], fields: _Request) -> Response:
    if overridden := [name for name in _SET_BY_THE_RUN if body.pop(name, None) is not None]:
        line.health.warn_once("sampling", f"the run's sampling settings override the agent's {', '.join(overridden)}")
    for name in ("stream", "stream_options", "max_tokens", "max_completion_tokens"):
        body.pop(name, None)
    try:
        completion = await line.recorder.complete(body, fields.max_completion_tokens or fields.max_tokens)
    except LimitReached as limit:
        code = "context_length_exceeded" if str(limit) == "context_limit" else str(limit)
        return _error(400, f"The episode has reached its {str(limit).replace('_', ' ')}.", code)
    except RequestRefused as error:
        return _error(error.status, str(error), error.code)
    except EndpointError as error:
        if not line.broken.done():
            line.broken.set_result(error)
        return _error(503, str(error), "engine_unavailable")
    if not fields.stream:
        return _json(completion.body)
    chunks = _chunks(completion.body, bool((fields.stream_options or {}).get("include_usage")))
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return Response(f"{events}data: [DONE]\n\n", content_type="text/event-stream")


def _chunks(body: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """A finished reply as a stream. It is on record before the agent sees any of it, however early it stops reading."""
    envelope = {key: value for key, value in body.items() if key not in ("choices", "usage")}
    for choice in body["choices"]:
        if "message" not in choice:
            yield envelope | {"choices": [choice]}
            continue
        envelope["object"] = "chat.completion.chunk"
        delta = {key: value for key, value in choice["message"].items() if value is not None}
        if delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        opening = {"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        yield envelope | {"choices": [opening]}
        yield envelope | {
            "choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]
        }
    if with_usage:
        yield envelope | {"choices": [], "usage": body.get("usage")}


def _json(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, content_type="application/json")


def _error(status: int, message: str, code: object) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return _json({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)


def _bypass_proxies_for_loopback() -> None:
    """For the clients that an agent builds, and the programs that it starts."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and "127.0.0.1" not in hosts.split(","):
        hosts = f"{hosts},127.0.0.1".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
