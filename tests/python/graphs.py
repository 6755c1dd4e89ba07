"""What the tests of the LangGraph adapter share: a scripted provider, and small graphs."""

import asyncio
import json

import pytest
from agentgpu.integrations.langgraph import DurableMiddleware, DurableToolNode
from frameworks import provider
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from provider_wires import ChatCompletions

THREAD = {"configurable": {"thread_id": "1"}}


class Wire(ChatCompletions):
    @classmethod
    def check(cls, body):
        assert body["messages"]


def respond(body):
    """The last user's message is the script: texts, which may quote the `{results}`, and lists of calls."""
    messages = body["messages"]
    last = max(place for place, one in enumerate(messages) if one["role"] == "user")
    text, since = messages[last]["content"], messages[last:]
    replies = json.loads(text) if text.startswith("[") else [f"Heard {len(messages)}: {text[:20]}"]
    reply = replies[min(sum(one["role"] == "assistant" for one in since), len(replies) - 1)]
    if isinstance(reply, str):
        answer = Wire.reply(
            reply.replace("{results}", ", ".join(map(str, Wire.results({"messages": since}))))
        )
    else:  # Its ids repeat, as those of some providers do.
        answer = Wire.reply(calls=[(f"call_{place}", *one) for place, one in enumerate(reply)])
    answer.body["id"] = f"chatcmpl-{len(messages)}-{hash(text)}"
    return answer


def script(*replies):
    return {"messages": [{"role": "user", "content": json.dumps(replies)}]}


def chat_model(url, name="m"):
    """It keeps no connection, since it is used on many event loops."""
    headers = {"connection": "close"}
    return ChatOpenAI(model=name, base_url=url, api_key="none", stream_usage=True, default_headers=headers)


def agent_of(model, *tools, middleware=(), **options):
    return create_agent(model, tools, middleware=[*middleware, DurableMiddleware()], name="agent", **options)


def by_hand(model, *tools, node=DurableToolNode, **options):
    def chat(state):
        return {"messages": [model.bind_tools(tools).invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(chat).add_node(node(tools))
    builder.add_edge(START, "chat").add_conditional_edges("chat", tools_condition).add_edge("tools", "chat")
    return builder.compile(name="by-hand", **options)


def in_a_row(*nodes, state=MessagesState, **options):
    return (
        StateGraph(state)
        .add_sequence(nodes)
        .add_edge(START, nodes[0].__name__)
        .compile(name="row", **options)
    )


def answer(state):
    return state["messages"][-1].content


def sync(agent, *args, **options):
    return agent.invoke(*args, **options)


def awaited(agent, *args, **options):
    return asyncio.run(agent.ainvoke(*args, **options))


def sync_chunks(agent, each, *args, **options):
    for chunk in agent.stream(*args, **options):
        if each(chunk):
            break


def async_chunks(agent, each, *args, **options):
    async def main():
        chunks = agent.astream(*args, **options)
        async for chunk in chunks:
            if each(chunk):
                break
        await chunks.aclose()

    asyncio.run(main())


both_ways = pytest.mark.parametrize("invoke", [sync, awaited])
both_streams = pytest.mark.parametrize("stream", [sync_chunks, async_chunks])
both_kinds = pytest.mark.parametrize("build", [agent_of, by_hand])


@tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADD = [("add", {"a": 1, "b": 2})]


@pytest.fixture(autouse=True)
def no_langsmith(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


@pytest.fixture(scope="module")
def shared_llm():
    with provider(Wire, respond) as server:
        server.chat = chat_model(server.url)
        yield server


@pytest.fixture
def llm(shared_llm):
    shared_llm.received.clear()
    shared_llm.respond = respond
    return shared_llm
