"""The OpenAI-style address that agents call. Each episode has its own path and key on one loopback port."""

import asyncio
import importlib
import json
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollout.endpoint import EndpointError, RequestRefused
from rollout.episodes.messages import MessageShape, first_fault
from rollout.episodes.recorder import LimitReached, Recorder
from rollout.health import Health
from rollout.open_files import max_agent_calls

_MAX_BODY_BYTES = 32 << 20
# The trainer must know the distribution that each token came from, so an agent cannot change it.
_SET_BY_THE_RUN = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("logit_bias", "frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_Prompt = str | Annotated[list[int], Field(min_length=1)]


class _Request(BaseModel):
    """The fields that are read on the way through. The server checks the rest."""

    model_config = ConfigDict(strict=True)

    messages: list[MessageShape] | None = Field(None, min_length=1)
    prompt: _Prompt | Annotated[list[_Prompt], Field(min_length=1)] | None = None
    n: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Session:
    """One episode's address and key, and the calls that it has open."""

    base_url: str
    api_key: str
    recorder: Recorder
    health: Health
    broken: asyncio.Future[EndpointError]
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    def __init__(self, model: str) -> None:
        self._model = model
        self._sessions: dict[str, Session] = {}
        self.call_slots = asyncio.Semaphore(max_agent_calls())  # for the agents' clients, on the user's loop

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/episodes/{episode}/v1/{route:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        self._origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await web.SockSite(self._runner, listener, backlog=4096).start()
        _bypass_proxies_for_loopback()
        await asyncio.to_thread(importlib.import_module, "openai")  # now, and not in the first episode's time
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @asynccontextmanager
    async def admit(self, recorder: Recorder, health: Health) -> AsyncIterator[Session]:
        episode, broken = secrets.token_hex(8), asyncio.get_running_loop().create_future()
        session = Session(f"{self._origin}/episodes/{episode}/v1", secrets.token_hex(16), recorder, health, broken)
        self._sessions[episode] = session
        try:
            yield session
        finally:
            del self._sessions[episode]
            for call in session.calls:  # the agent did not wait for these, so they earned nothing
                call.cancel()

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self._answer(request)
        # An idle connection would hold two descriptors, and closing it later races with an agent that reuses it.
        response.force_close()
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"The body is over the limit of {_MAX_BODY_BYTES} bytes.", "invalid_request")
        session, route = self._sessions.get(request.match_info["episode"]), request.match_info["route"]
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if session is None or not secrets.compare_digest(key.encode(errors="replace"), session.api_key.encode()):
            return _error(401, "This key does not belong to a running episode.", "invalid_api_key")
        if route == "models":
            model = {"id": self._model, "object": "model", "created": 0, "owned_by": "megatron-rl"}
            return _json({"object": "list", "data": [model]})
        if route not in ("chat/completions", "completions"):
            return _error(404, f"/{route} is not served: use chat completions.", "not_found")
        try:
            fields = _Request.model_validate_json(data)
        except ValidationError as error:
            return _error(400, first_fault(error), "invalid_request")
        needed, other = ("prompt", "messages") if route == "completions" else ("messages", "prompt")
        if getattr(fields, needed) is None:
            return _error(400, f"`{needed}` is required.", "invalid_request")
        body = json.loads(data)
        body.pop(other, None)
        call = asyncio.current_task()
        assert call is not None
        session.calls.add(call)
        try:
            return await _forward(session, body, fields)
        finally:
            session.calls.discard(call)


async def _forward(session: Session, body: dict[str, Any], fields: _Request) -> web.Response:
    if overridden := [name for name in _SET_BY_THE_RUN if body.pop(name, None) is not None]:
        session.health.warn_once(
            "sampling", f"the run's sampling settings override the agent's {', '.join(overridden)}"
        )
    for name in ("stream", "stream_options", "max_tokens", "max_completion_tokens"):
        body.pop(name, None)
    try:
        max_tokens = fields.max_completion_tokens or fields.max_tokens
        answer = _joined([(await session.recorder.complete(it, max_tokens)).body for it in _one_prompt_each(body)])
    except LimitReached as limit:
        message = f"The episode has reached its {str(limit).replace('_', ' ')}."
        if str(limit) == "context_limit":  # LiteLLM knows an overflow by OpenAI's words alone
            return _error(400, f"This model's maximum context length is exceeded. {message}", "context_length_exceeded")
        return _error(400, message, str(limit))
    except RequestRefused as error:
        return _error(error.status, str(error), error.code)
    except EndpointError as error:
        if not session.broken.done():
            session.broken.set_result(error)
        return _error(503, str(error), "engine_unavailable")
    if not fields.stream:
        return _json(answer)
    chunks = _chunks(answer, bool((fields.stream_options or {}).get("include_usage")))
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return web.Response(text=f"{events}data: [DONE]\n\n", content_type="text/event-stream")


def _one_prompt_each(body: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(prompts := body.get("prompt"), list) and not isinstance(prompts[0], int):
        return [body | {"prompt": prompt} for prompt in prompts]
    return [body]


def _joined(answers: list[dict[str, Any]]) -> dict[str, Any]:
    if len(answers) == 1:
        return answers[0]
    choices = [it for answer in answers for it in sorted(answer["choices"], key=lambda choice: choice["index"])]
    counts = ("prompt_tokens", "completion_tokens", "total_tokens")
    return answers[0] | {
        "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
        "usage": {name: sum((answer.get("usage") or {}).get(name, 0) for answer in answers) for name in counts},
    }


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


def _json(body: object, status: int = 200) -> web.Response:
    return web.json_response(body, status=status)


def _error(status: int, message: str, code: object) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return _json({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)


def _bypass_proxies_for_loopback() -> None:
    """For the clients that an agent builds, and the programs that it starts."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and "127.0.0.1" not in hosts.split(","):
        hosts = f"{hosts},127.0.0.1".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
