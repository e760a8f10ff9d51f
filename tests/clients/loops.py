"""`python loops.py CLIENT URL [RECIPE]`: a streamed tool loop. Prints the ports that the tool ran with, and the answer.

A recipe is a file that makes the client's `model`.
"""

import asyncio
import json
import runpy
import sys

URL, MODEL, QUESTION = sys.argv[2], "gpt-oss", "[loop] When is high tide in Brest?"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide_times", "parameters": SCHEMA}}]
RECIPE = runpy.run_path(sys.argv[3]) if sys.argv[3:] else {}
ports = []


def tide_times(port: str) -> str:
    """The time of high tide."""
    ports.append(port)
    return "06:10"


def by_hand(complete):
    messages = [{"role": "user", "content": QUESTION}]
    while (message := complete(messages)).tool_calls and len(messages) < 6:
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = tide_times(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def openai():
    from openai import OpenAI

    def complete(messages):
        client = RECIPE.get("client") or OpenAI(base_url=URL, api_key="none")
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=TOOLS) as s:
            return s.get_final_completion().choices[0].message

    return by_hand(complete)


async def litellm():
    from litellm import completion, stream_chunk_builder

    name = f"openai/{MODEL}" if RECIPE else f"hosted_vllm/{MODEL}"

    def complete(messages):
        chunks = completion(name, messages, tools=TOOLS, api_base=URL, api_key="none", stream=True)
        return stream_chunk_builder(list(chunks)).choices[0].message

    return by_hand(complete)


async def langchain():
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model = RECIPE.get("model") or ChatOpenAI(model=MODEL, base_url=URL, api_key="none")
    model, messages = model.bind_tools([tide_times]), [HumanMessage(QUESTION)]
    while len(messages) < 6:
        first, *rest = [chunk async for chunk in model.astream(messages)]
        messages.append(reply := sum(rest, first))
        if not reply.tool_calls:
            break
        messages += [ToolMessage(tide_times(**call["args"]), tool_call_id=call["id"]) for call in reply.tool_calls]
    return reply.content


async def pydantic_ai():
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(context, events):
        async for _ in events:
            pass

    model = RECIPE.get("model") or OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key="none"))
    return (await Agent(model, tools=[Tool(tide_times)]).run(QUESTION, event_stream_handler=drain)).output


async def agents(model="OpenAIChatCompletionsModel"):
    import agents as sdk
    from openai import AsyncOpenAI

    model = RECIPE.get("model") or getattr(sdk, model)(MODEL, AsyncOpenAI(base_url=URL, api_key="none"))
    run = sdk.Runner.run_streamed(
        sdk.Agent("tides", model=model, tools=[sdk.function_tool(tide_times)]), QUESTION, max_turns=3
    )
    async for _ in run.stream_events():
        pass
    return run.final_output


async def agents_responses():
    return await agents("OpenAIResponsesModel")


try:
    outcome = {"answer": asyncio.run(globals()[sys.argv[1]]())}
except Exception as error:
    outcome = {"error": type(error).__name__}
print(json.dumps({"ports": ports, **outcome}))
