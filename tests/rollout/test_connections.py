"""What the gateway takes, and which way requests travel."""

import socket

import pytest
from aiohttp import ThreadedResolver, web
from aiohttp.test_utils import RawTestServer

from tests.rollout.mock_server import failure
from tests.rollout.test_agents import AGENT


@pytest.mark.parametrize(
    ("prompt", "each"), [(["a"], ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])]
)
async def test_the_gateway_takes_every_form_of_prompt(server, agent, play, prompt, each):
    texts = [f"{it}/{sample}" for it in each for sample in range(2)]
    agent(f"""
        whole = await client.completions.create(model="any", prompt={prompt}, n=2)
        assert [(it.index, it.text) for it in whole.choices] == {list(enumerate(texts))}
        assert whole.usage.completion_tokens == {len("".join(texts))}
        stream = await client.completions.create(model="any", prompt={prompt}, n=2, stream=True)
        assert [it async for chunk in stream for it in chunk.choices] == whole.choices
        return 1
    """)
    server.script = lambda body, sample: f"{body['prompt']}/{sample}"
    (episode,) = await play(AGENT, group_size=1)
    assert (episode.error, episode.reward, len(episode.turns)) == (None, 1, 2 * len(texts))
    assert [request["prompt"] for request in server.requests] == each * 2


@pytest.mark.parametrize(("own_server", "proxied"), [(True, 0), (False, 1)])
async def test_only_another_partys_server_is_reached_through_the_proxy(server, build, monkeypatch, own_server, proxied):
    through_proxy = []

    async def relay(request):
        through_proxy.append(request.raw_path)
        if own_server:
            return failure(403, "the proxy does not know this host")
        return web.json_response({"choices": [{"index": 0, "finish_reason": "stop", "message": {"content": "4"}}]})

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **kwargs: resolve("127.0.0.1", *args, **kwargs))
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", ThreadedResolver)
    server.script = lambda body, sample: "4"
    async with RawTestServer(relay, host="127.0.0.1") as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        url = server.url.replace("127.0.0.1", "trainer.test")
        async with build({"train": "rows.jsonl"}, group_size=1).connect(url, exact_tokens=own_server) as collector:
            assert (await collector.group(0)).trajectories[0].reward == 1
    assert (len(through_proxy), len(server.requests)) == (proxied, 1 - proxied)
