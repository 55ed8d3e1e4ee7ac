"""The Quart app: routes, the API key, and replies as JSON or as server-sent events."""

import hmac
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from quart import Quart, Response, request
from werkzeug.exceptions import RequestEntityTooLarge

from inference_server.chat.format import ChatFormat
from inference_server.http.chat_completions import ChatCompletions
from inference_server.http.completions import Completions
from inference_server.http.encodings import encode, encode_event
from inference_server.http.errors import ApiError
from inference_server.http.metrics import ServerMetrics
from inference_server.http.replies import Job, Json, in_thread_if
from inference_server.launch import Launch
from inference_server.transport.client import InferenceClient
from inference_server.transport.coordinator import Coordinator
from rl_base.runtime.arrays import COMPACT_REPLY

_INLINE_BODY_BYTES = 16 << 10  # a larger body is tokenized in a thread, so that other streams keep flowing


class Server:
    def __init__(
        self,
        launch: Launch,
        chat_format: ChatFormat,
        coordinator: Coordinator,
        client: InferenceClient,
        api_key: str | None,
    ) -> None:
        self.passed_self_test = False
        self._launch = launch
        self._model = launch.config.served_name or launch.model
        self._coordinator = coordinator
        self._client = client
        self._api_key = api_key
        self._chat = ChatCompletions(chat_format)
        self._text = Completions(chat_format.vocabulary)
        self._metrics = ServerMetrics(coordinator)
        self._started = int(time.time())
        self._preparing = 0  # requests

        self.app = app = Quart(__name__, static_folder=None)
        app.config.update(MAX_CONTENT_LENGTH=launch.config.max_body_bytes, RESPONSE_TIMEOUT=None)
        for prefix in ("", "/v1"):
            app.post(f"{prefix}/chat/completions")(self.chat_completions)
            app.post(f"{prefix}/completions")(self.completions)
            app.get(f"{prefix}/models")(self.models)
            app.get(f"{prefix}/models/<path:name>")(self.model)
            app.get(f"{prefix}/health")(self.health)
        app.get("/metrics")(self.metrics)
        app.before_request(self._check_key)
        app.after_request(self._count)
        app.errorhandler(Exception)(self._error)

    async def chat_completions(self) -> Response:
        return await self._generate(self._chat.prepare)

    async def completions(self) -> Response:
        return await self._generate(self._text.prepare)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return _json(self._model_card())

    async def health(self) -> Response:
        coordinator = self._coordinator
        status = "starting" if coordinator.status == "ready" and not self.passed_self_test else coordinator.status
        report: Json = {"status": status}
        if self._has_key():  # a load balancer needs the status alone, and a cause can hold a traceback
            report["engines"] = [asdict(engine.hello) | asdict(engine.stats) for engine in coordinator.engines]
            report["open_requests"] = coordinator.open_requests
            report |= {"cause": coordinator.cause} if status == "dead" else {}
        return _json(report, 200 if status == "ready" else 503)

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), content_type=CONTENT_TYPE_LATEST)

    async def _generate(self, prepare: Callable[[bytes, int], Job]) -> Response:
        started = time.monotonic()
        body = await request.get_data(cache=False, as_text=False, parse_form_data=False)
        max_context = self._coordinator.max_context()
        # Before the template, which is most of what a request costs here.
        self._coordinator.check_room(self._preparing + self._client.open_requests)
        self._preparing += 1
        try:
            job = await in_thread_if(len(body) > _INLINE_BODY_BYTES, prepare, body, max_context)
        finally:
            self._preparing -= 1
        self._check_model(job.request.model)
        job.check_fits(max_context)
        if not job.request.stream:
            compact = request.headers.get("Accept") == COMPACT_REPLY
            reply = await job.whole_reply(self._client, self._model, compact)
            self._metrics.reply_seconds.observe(time.monotonic() - started)
            return Response(reply, content_type=COMPACT_REPLY if compact else "application/json")
        chunks = job.chunks(self._client, self._model)
        first = await anext(chunks)  # until now a failure can still have its own status
        self._metrics.first_chunk_seconds.observe(time.monotonic() - started)
        events = self._events(first, chunks, started)
        return Response(events, content_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _events(self, first: Json, rest: AsyncGenerator[Json], started: float) -> AsyncGenerator[bytes]:
        async with aclosing(rest):
            try:
                yield encode_event(first)
                async for chunk in rest:
                    yield encode_event(chunk)
            except Exception as error:  # no [DONE] follows, so that no client takes the reply for whole
                yield encode_event(ApiError.from_exception(error).body)
                return
        self._metrics.reply_seconds.observe(time.monotonic() - started)
        yield b"data: [DONE]\n\n"

    def _model_card(self) -> Json:
        card = {"id": self._model, "object": "model", "created": self._started, "owned_by": "megatron-rl"}
        return card | ({"max_model_len": self._coordinator.max_context()} if self._coordinator.engines else {})

    def _check_model(self, name: str | None) -> None:
        if name not in (None, "", self._model) and not self._launch.in_training:
            raise ApiError(404, "model_not_found", f"this server has {self._model!r}, not {name!r:.200}", "model")

    def _has_key(self) -> bool:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        return not self._api_key or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        )

    async def _check_key(self) -> None:
        if request.endpoint != "health" and not self._has_key():
            raise ApiError(401, "invalid_api_key", "send this server's API key as `Authorization: Bearer KEY`")

    async def _count(self, response: Response) -> Response:
        self._metrics.responses.labels(request.endpoint or "unknown", response.status_code).inc()
        return response

    async def _error(self, error: Exception) -> Response:
        if isinstance(error, RequestEntityTooLarge):
            error.description = f"the body is over the limit of {self._launch.config.max_body_bytes} bytes"
        failure = ApiError.from_exception(error)
        return _json(failure.body, failure.status, failure.headers)


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, content_type="application/json")
