"""The OpenAI Agents SDK, unchanged, runs a tool through the server."""

import agents
import openai
import pytest

from tests.support.serving import MODEL


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_calls_its_tool_and_answers(scripted, tokenizer, streamed):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    def reply(request):
        _, answered, result = tokenizer.decode(request.prompt).partition("<tool_response>\n")
        call = '<think>I add.</think><tool_call>{"name": "add", "arguments": {"a": 20, "b": 22}}</tool_call>'
        return tokenizer.encode((f"It is {result.split()[0]}." if answered else call) + tokenizer.eos_token)

    scripted.engine.reply = reply
    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=scripted.url, api_key="none", max_retries=0) as client:
        model = agents.OpenAIChatCompletionsModel(MODEL, client)
        agent = agents.Agent(name="Adder", instructions="Use the tool.", model=model, tools=[add])
        if streamed:
            result = agents.Runner.run_streamed(agent, "20 + 22?")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "20 + 22?")
    assert result.final_output == "It is 42."
