"""Token ids in, generations out, over a DEALER socket to the coordinator."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self, cast

import zmq
from pydantic import TypeAdapter, ValidationError

from inference_server.compact_generation import AnyGeneration, CompactGeneration
from inference_server.generation import (
    ContextLengthExceeded,
    EngineUnavailable,
    Generation,
    InferenceError,
    InvalidRequest,
    Overloaded,
    SamplingParams,
)
from inference_server.token_ids import as_token_ids
from inference_server.transport.auth import API_KEY_VARIABLE, api_key_from_environment, present_key
from inference_server.transport.protocol import (
    CODEC,
    EVERY_REQUEST,
    HEARTBEAT_SECONDS,
    SILENT_TICKS,
    Abort,
    CompactOutput,
    Failure,
    Output,
    Submit,
)
from inference_server.transport.sockets import LoopSocket
from rl_base.runtime.codec import ProtocolError
from rl_base.runtime.errors import InputError

_ERRORS = {error.code: error for error in (InvalidRequest, ContextLengthExceeded, Overloaded, EngineUnavailable)}
_SUBMIT = TypeAdapter(Submit)
_MONITOR_IDS = itertools.count()


@dataclass
class _Pending:
    inbox: asyncio.Queue[AnyGeneration | InferenceError]
    first_index: int
    unfinished: int


class InferenceClient:
    """Use inside `async with`. Cancelling a call, or closing a stream, aborts its request in the engine.

    A `tcp://` address needs the server's API key, given here or in the environment.
    """

    def __init__(self, address: str, api_key: str | None = None) -> None:
        self._address = address
        self._api_key = api_key or api_key_from_environment()
        if address.startswith("tcp://") and not self._api_key:
            raise InputError(f"{address} needs the server's API key: pass api_key or set {API_KEY_VARIABLE}")
        self._pending: dict[int, _Pending] = {}
        self._request_ids = itertools.count()
        self._silent_ticks = 0
        self._open = False

    async def __aenter__(self) -> Self:
        dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://disconnects-{next(_MONITOR_IDS)}")
        self._dealer = LoopSocket(dealer, self._receive)
        self._monitor = LoopSocket(monitor, self._disconnected)
        if self._api_key and self._address.startswith("tcp://"):
            dealer.ipv6 = True
            present_key(dealer, self._api_key)
        try:
            dealer.connect(self._address)
        except zmq.ZMQError as error:
            self._close_sockets()
            raise InputError(f"{self._address!r} is not a ZMQ address: {error}") from error
        self._watchdog = asyncio.create_task(self._watch_heartbeats())
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        self._watchdog.cancel()
        self._fail_all(EngineUnavailable, "the client was closed")
        self._close_sockets()

    @property
    def open_requests(self) -> int:
        return len(self._pending)

    async def add_request(self, prompt_tokens: Any, params: SamplingParams) -> Generation:
        return (await self.sample(prompt_tokens, params, n=1))[0]

    async def sample(self, prompt_tokens: Any, params: SamplingParams, n: int) -> list[Generation]:
        """`n` whole generations, which share one prefill."""
        async with aclosing(self.submit([prompt_tokens], params, n, stream=False)) as generations:
            return sorted([generation async for generation in generations], key=lambda generation: generation.index)

    def stream(self, prompt_tokens: Any, params: SamplingParams, n: int = 1) -> AsyncGenerator[Generation]:
        """Pieces as they are sampled. `Generation.extend` joins those of one `index`."""
        return self.submit([prompt_tokens], params, n, stream=True)

    def submit(
        self, prompts: Sequence[Any], params: SamplingParams, n: int, stream: bool
    ) -> AsyncGenerator[Generation]:
        """The general form. Sample `j` of prompt `i` has index `i * n + j`, and one failure ends them all."""
        return cast(AsyncGenerator[Generation], self._submit(prompts, params, n, stream, compact=False))

    async def submit_compact(
        self, prompts: Sequence[Any], params: SamplingParams, n: int
    ) -> AsyncGenerator[CompactGeneration]:
        """Whole samples as arrays, for the HTTP server. An engine is free to answer with lists."""
        async with aclosing(self._submit(prompts, params, n, stream=False, compact=True)) as generations:
            async for whole in generations:
                yield CompactGeneration.from_lists(whole) if isinstance(whole, Generation) else whole

    async def _submit(
        self, prompts: Sequence[Any], params: SamplingParams, n: int, stream: bool, compact: bool
    ) -> AsyncGenerator[AnyGeneration]:
        if not self._open:
            raise RuntimeError("use the client inside `async with InferenceClient(address) as client`")
        requests = [self._checked_request(prompt, params, n, stream, compact) for prompt in prompts]
        inbox: asyncio.Queue[AnyGeneration | InferenceError] = asyncio.Queue()
        try:
            for position, request in enumerate(requests):
                self._pending[request.request_id] = _Pending(inbox, position * n, n)
                self._dealer.send(CODEC.encode(request))
            unfinished = len(requests) * n
            while unfinished:
                piece = await inbox.get()
                if isinstance(piece, InferenceError):
                    raise piece
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            for request in requests:
                self._abort(request.request_id)

    def _checked_request(self, prompt: Any, params: SamplingParams, n: int, stream: bool, compact: bool) -> Submit:
        """The coordinator cannot tell whose request a malformed frame was, so none may leave."""
        fields = {"request_id": next(self._request_ids), "params": params, "n": n, "stream": stream, "compact": compact}
        try:
            return _SUBMIT.validate_python({**fields, "prompt": as_token_ids(prompt)})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InvalidRequest(f"{problem['loc'][0]}: {problem['msg']}") from error
        except TypeError as error:
            raise InvalidRequest(str(error)) from error

    def _abort(self, request_id: int) -> None:
        if self._pending.pop(request_id, None):
            self._dealer.send(CODEC.encode(Abort(request_id)))

    def _receive(self, frames: list[bytes]) -> None:
        self._silent_ticks = 0
        try:
            message = CODEC.decode(frames[-1])
        except ProtocolError as error:
            self._fail_all(InferenceError, str(error))
            return
        match message:
            case Output(request_id) | CompactOutput(request_id) if pending := self._pending.get(request_id):
                for generation in message.generations:
                    generation.index += pending.first_index
                    pending.unfinished -= generation.finish_reason is not None
                    pending.inbox.put_nowait(generation)
                if not pending.unfinished:
                    del self._pending[request_id]
            case Failure(request_id, _, text) if request_id == EVERY_REQUEST:
                self._fail_all(InferenceError, text)
            case Failure(request_id, code, text) if request_id in self._pending:
                self._pending.pop(request_id).inbox.put_nowait(_ERRORS.get(code, InferenceError)(text))

    def _disconnected(self, _: list[bytes]) -> None:
        self._fail_all(EngineUnavailable, f"the server at {self._address} closed the connection, or refused the key")

    async def _watch_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_ticks = self._silent_ticks + 1 if self._pending else 0
            if self._silent_ticks > SILENT_TICKS:
                seconds = SILENT_TICKS * HEARTBEAT_SECONDS
                self._fail_all(EngineUnavailable, f"no answer from {self._address} for {seconds:g} s")

    def _fail_all(self, error: type[InferenceError], text: str) -> None:
        for request_id, pending in list(self._pending.items()):
            pending.inbox.put_nowait(error(text))
            self._abort(request_id)

    def _close_sockets(self) -> None:
        self._dealer.socket.disable_monitor()
        self._monitor.close()
        self._dealer.close()
