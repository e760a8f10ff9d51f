"""A tool loop on the OpenAI SDK. Run it: python examples/client.py http://127.0.0.1:8000/v1"""

import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key="none")
parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "tide_times", "parameters": parameters}}]
messages = [{"role": "user", "content": "When is high tide in Brest?"}]

for _ in range(2):
    with client.chat.completions.stream(model="gpt-oss", messages=messages, tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    messages.append(message.to_dict())
    for call in message.tool_calls or ():
        print("call:", call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "06:10"})
    if message.content:
        print("answer:", message.content)
        break
