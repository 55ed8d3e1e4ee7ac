"""Plays the user's agent, which reaches the model through an address of its episode's own."""

import asyncio
import copy
import inspect
import ssl
from typing import Any

from rollout.config import EnvironmentConfig
from rollout.episodes.multi_turn import MultiTurnPlayer
from rollout.episodes.player import Services
from rollout.episodes.recorder import Recorder
from rollout.health import Health
from rollout.plugins import load_object
from rollout.trajectory import Row
from rollout.user_code import UserCodeFailed, as_reward


class AgentPlayer(MultiTurnPlayer):
    culprit = "the agent"

    def __init__(self, config: EnvironmentConfig, health: Health) -> None:
        super().__init__(config, health)
        assert config.agent is not None
        self._agent = load_object(config.agent)
        try:
            inspect.signature(self._agent).bind({}, None)
            if not inspect.iscoroutinefunction(self._agent):
                raise TypeError("it is not async")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{config.agent} must have the form `async def run(row, client)`: {error}") from error
        # The address is plain HTTP. Without a context to share, each client would load every certificate.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def play_episode(self, row: Row, recorder: Recorder, services: Services) -> float | None:
        assert services.gateway is not None
        async with services.gateway.admit(recorder, self.health) as line:
            agent = asyncio.create_task(services.user_loop.run(self._run(row, line.base_url, line.api_key)))
            either: list[asyncio.Future[Any]] = [agent, line.broken]
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                agent.cancel()
                (outcome,) = await asyncio.gather(agent, return_exceptions=True)
            if line.broken.done():  # even if the agent caught the error and returned a reward
                raise line.broken.result()
        if recorder.limit and (outcome is None or isinstance(outcome, UserCodeFailed)):
            return self.config.limit_reward
        if isinstance(outcome, BaseException):
            raise outcome
        if not recorder.turns and not recorder.limit:
            raise UserCodeFailed("made no successful call through the client that it was given")
        return as_reward(outcome)

    async def _run(self, row: Row, base_url: str, api_key: str) -> object:
        import openai  # takes seconds, and only agents need it

        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=self._tls)
        async with openai.AsyncOpenAI(
            base_url=base_url, api_key=api_key, http_client=http, max_retries=0, timeout=None
        ) as client:
            return await self._agent(copy.deepcopy(row), client)
