"""Requests that have a contract, and turns that break it."""

from tests.support.harness import CALL, FINAL, THINK

PORT = {
    "type": "object",
    "properties": {"port": {"type": "string"}},
    "required": ["port"],
    "additionalProperties": False,
}
BREST = '{"port":"Brest"}'
CALL_HEADER = "<|channel|>commentary to=functions.tides <|constrain|>json<|message|>"
FINAL_HEADER = "<|channel|>final<|message|>"


def tool(name="tides", parameters=PORT, **more):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **more}}


def json_format(schema=PORT):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}}


LAX = {"tools": [tool(), tool("moon")]}
STRICT = {"tools": [tool(strict=True), tool("moon")]}
NAMED = LAX | {"tool_choice": {"type": "function", "function": {"name": "tides"}}}
REQUIRED = LAX | {"tool_choice": "required"}


def answering(text):
    return f"{THINK}{FINAL}{text}<|return|>"


def calling(arguments, name="tides"):
    return f"{THINK}{CALL.replace('tides', name)}{arguments}<|call|>"


# name: the request, what the model wrote, the part of that which is then reasoning, and the cause
BREACHES = {
    "prose under a forced call": (NAMED, answering("It is high."), "It is high.", "no_call"),
    "another tool": (NAMED, calling(BREST, "moon"), BREST, "no_call"),
    "a number for a string": (STRICT, calling('{"port":42}'), '{"port":42}', "missed_schema"),
    "no JSON for a strict tool": (STRICT, calling('{"port":Brest}'), '{"port":Brest}', "bad_call"),
    "no JSON for any tool": (LAX, calling('{"port":"Brest"]}'), '{"port":"Brest"]}', "bad_call"),
    "prose under a format": (json_format(), answering("In Brest."), "In Brest.", "bad_answer"),
    "a list for an object": (json_format(), answering('["Brest"]'), '["Brest"]', "bad_answer"),
    "no answer under a format": (json_format(), f"{THINK[:-7]}<|return|>", "", "empty_turn"),
}
