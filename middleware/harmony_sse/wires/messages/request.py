"""The parts of a Messages request that are translated. Any other field of them is ignored."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...base.codec import Json

Content = str | list[Json]


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class Block(Struct):
    type: str


class Text(Struct):
    text: str


class Thinking(Struct):
    thinking: str


class ToolUse(Struct):
    id: str
    name: str
    input: Json


class ToolResult(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class ToolReference(Struct):
    tool_name: str


class Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Request(Struct):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)]
    system: Content | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the name that `output_config.format` had in its beta
