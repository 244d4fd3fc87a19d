"""Each framework, with its default settings, greets, calls a tool and gets a structured answer."""

from typing import Literal

import pytest

pytest.importorskip("agents")

import pydantic

from tests.chat_cases import ANSWER, ASK, HELLO, REPORTED, user
from tests.servers import SMALL, serve

pytestmark = pytest.mark.frameworks
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Report(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]
    sky: Literal["grey", "sunny"]


@pytest.fixture(scope="module")
def server(trained_qwen3):
    with serve(trained_qwen3, *SMALL, "--dtype", "float32", "--served-model-name", "tiny") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")


@pytest.fixture
def get_weather():
    """The tool. A test passes only if it was called once, for Paris."""
    asked = []

    def get_weather(city: str) -> str:
        """The sky over a city."""
        asked.append(city)
        return "sunny"

    yield get_weather
    assert asked == ["Paris"]


def test_openai_chat(get_weather):
    import openai

    class Weather(pydantic.BaseModel):
        city: str

    chat, tools = [user(ASK)], [openai.pydantic_function_tool(Weather, name="get_weather")]
    with openai.OpenAI() as client:
        fields = {"model": "tiny", "messages": chat, "tools": tools, "response_format": Report}
        said = client.chat.completions.parse(**fields).choices[0].message
        (call,) = said.tool_calls
        sky = get_weather(call.function.parsed_arguments.city)
        chat += [said, {"role": "tool", "tool_call_id": call.id, "content": sky}]
        with client.chat.completions.stream(**fields) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == Report(**REPORTED)


def test_openai_responses(get_weather):
    import openai

    class Weather(pydantic.BaseModel):
        city: str

    items, tools = [user(ASK)], [openai.pydantic_function_tool(Weather, name="get_weather")]
    with openai.OpenAI() as client:
        fields = {"model": "tiny", "input": items, "tools": tools, "text_format": Report}
        thought, call = client.responses.parse(**fields).output
        sky = get_weather(call.parsed_arguments.city)
        items += [thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": sky}]
        with client.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_parsed == Report(**REPORTED)


@whole_and_streamed
def test_the_agents_sdk(complete, get_weather, streamed):
    from agents import Agent, Runner, function_tool

    async def run(agent, prompt):
        if not streamed:
            return (await Runner.run(agent, prompt)).final_output
        result = Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def both():
        agent = Agent("Weather", instructions="Be brief.", model="tiny")
        reporter = agent.clone(tools=[function_tool(get_weather)], output_type=Report)
        return await run(agent, HELLO), await run(reporter, ASK)

    assert complete(both()) == ("Hello there!", Report(**REPORTED))


@whole_and_streamed
@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny"])
def test_pydantic_ai(complete, get_weather, model, streamed):
    from pydantic_ai import Agent

    async def run(agent, prompt):
        if not streamed:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    async def both():
        return await run(Agent(model), HELLO), await run(
            Agent(model, tools=[get_weather], output_type=Report), ASK
        )

    assert complete(both()) == ("Hello there!", Report(**REPORTED))


@whole_and_streamed
def test_langchain(get_weather, streamed):
    from langchain.agents import create_agent

    agent, given = (
        create_agent("openai:tiny", [get_weather], response_format=Report),
        {"messages": [user(ASK)]},
    )
    if streamed:
        *_, (_, state) = agent.stream(given, stream_mode=["messages", "values"])
    else:
        state = agent.invoke(given)
    assert state["structured_response"] == Report(**REPORTED)


@pytest.mark.parametrize("settings", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchains_chat_model(get_weather, settings):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", **settings)
    assert model.invoke(HELLO).text == "Hello there!"
    assert model.with_structured_output(Report).invoke(ASK) == Report(**REPORTED)
    assert create_agent(model, [get_weather]).invoke({"messages": [user(ASK)]})["messages"][-1].text == ANSWER
