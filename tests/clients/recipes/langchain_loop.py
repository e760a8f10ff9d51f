"""`python langchain_loop.py RECIPE QUESTION`. Prints the ports that the tool ran with, and the answer."""

import json
import runpy
import sys

from langchain_core.messages import HumanMessage, ToolMessage

ports = []


def tide_times(port: str) -> str:
    """The time of high tide."""
    ports.append(port)
    return f"{port}: 06:10"


model, messages = runpy.run_path(sys.argv[1])["model"].bind_tools([tide_times]), [HumanMessage(sys.argv[2])]
for _ in range(6):
    first, *rest = model.stream(messages)
    messages.append(reply := sum(rest, first))
    if not reply.tool_calls:
        break
    messages += [ToolMessage(tide_times(**call["args"]), tool_call_id=call["id"]) for call in reply.tool_calls]
print(json.dumps({"ports": ports, "answer": reply.content}))
