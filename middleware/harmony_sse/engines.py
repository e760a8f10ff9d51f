"""What is known about each inference engine. No other module names one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from .base.codec import Json

_RAW_OUTPUT = {"skip_special_tokens": False}
_RAW_AND_STOPPING = {**_RAW_OUTPUT, "stop_token_ids": [200002, 200012]}

# How upstreams say that they could not parse the model's output.
PARSE_ERROR = re.compile(
    # The Harmony library, in vLLM and others
    r"unexpected tokens remaining in message header"
    r"|Unexpected token \d+ while expecting start token"
    r"|Unknown role"
    r"|channel marker present but no channel value"
    r"|Unexpected EOS while waiting for message header"
    r"|message header did not contain a role"
    r"|could not decode header"
    r"|too many tokens remaining"
    r"|Expected 2 output messages"  # vLLM 0.10
    r"|Failed to parse input at pos \d+"  # llama.cpp
    r"|does not match the expected [\w -]{0,40}format"  # llama.cpp since June 2026, and LM Studio
    r"|Failed to parse tool call(?! arguments as JSON)"  # LM Studio; llama.cpp says the longer one of a history
    r"|error parsing tool call"  # Ollama
    r"|Expected special token \(<\|start\|>\)"  # Fireworks
)
PARSE_ERROR_CODES = ("tool_use_failed", "output_parse_failed", "json_validate_failed")  # Groq
UNPARSED_REST = re.compile(r"Failed to parse input at pos \d+: (.*)", re.DOTALL)
AT_STOP_TOKEN = re.compile(r"Unexpected token (?:199999|200002|200012) while")

# Fields of a message in which gateways repeat the reasoning.
OTHER_REASONING_FIELDS = (
    "reasoning_details",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
    "provider_specific_fields",
)
# Copies of the whole turn: SGLang's ids, on a choice or on a chunk, and llama.cpp's raw text.
WHOLE_OUTPUT_FIELDS = ("response_token_ids", "__verbose")
OUTPUT_ID_FIELD = ("sglext", "output_ids")
PROMPT_ID_FIELD = ("sglext", "input_ids")

# How they refuse a request. These are matched in lower case.
TAP_FIELDS = re.compile(r"(?:return_|completion_|\b)token_ids|nvext|extra_fields")
UNKNOWN_FIELD = re.compile(
    r"unsupported|unknown|unrecogni[sz]ed|unexpected (?:field|key|prop|arg|param)|extra|additional|no such"
    r"|not (?:support|permit|allow|accept|recogni[sz]e|take)"
)
CONTEXT_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|too long|too many tokens|(?:prompt|input|model) len|reduce the length"
)
LIST_OF_FIELDS = re.compile(r"expected one of.*", re.DOTALL)  # it names fields that are not at fault
NO_ROUTE = re.compile(r"route|^(?:file |page )?not (?:found|implemented|allowed)\.?$")
BAD_ROLE = re.compile(r"(?:unknown|invalid|unexpected)(?: message)? role")
BAD_ARGUMENTS = re.compile(r"\barguments\b|expecting value")
REASONING_BESIDE_CONTENT = re.compile(r"both content and thinking")  # gpt-oss's own chat template


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    signatures: tuple[str, ...] = ()  # its `owned_by` in /v1/models
    reasoning_field: str = "reasoning_content"  # where it writes reasoning, or "both"
    history_fields: tuple[str, ...] = ()  # where it reads replayed reasoning
    tap: Literal["return_token_ids", "nvext"] | None = None  # how to ask for token ids
    completions: bool = False  # whether a failed turn can be resumed through /v1/completions
    raw_fields: Json = field(default_factory=lambda: _RAW_OUTPUT)  # what makes it keep them
    prefers_completions: bool = False  # it has no tap, and its chat parser loses text silently
    strict_tools: bool = False  # whether it enforces `strict` and `tool_choice` with a Harmony grammar


VLLM = Engine(
    "vllm",
    signatures=("vllm", "vllm-frontend-rs"),
    reasoning_field="reasoning",
    history_fields=("reasoning", "reasoning_content"),
    tap="return_token_ids",
    completions=True,
    raw_fields=_RAW_AND_STOPPING,
    strict_tools=True,
)
DYNAMO = Engine(
    "dynamo",
    signatures=("nvidia",),
    history_fields=("reasoning_content",),
    tap="nvext",
    completions=True,
)
SGLANG = Engine(
    "sglang",
    signatures=("sglang",),
    history_fields=("reasoning_content",),
    completions=True,
    raw_fields={**_RAW_AND_STOPPING, "no_stop_trim": True},
    prefers_completions=True,
    strict_tools=True,
)
TENSORRT_LLM = Engine(
    "tensorrt-llm",
    signatures=("tensorrt_llm",),
    reasoning_field="both",
    history_fields=("reasoning_content",),
    completions=True,
    raw_fields=_RAW_AND_STOPPING,
    prefers_completions=True,
)
# Its /v1/completions would skip the grammar that it holds every call to, so a retry is the better cure.
LLAMACPP = Engine("llamacpp", signatures=("llamacpp",), history_fields=("reasoning_content",), raw_fields={})
OLLAMA = Engine("ollama", signatures=("library",), reasoning_field="reasoning", history_fields=("reasoning",))
# Providers give no tokens and take no rendered prompt. Most sign a model with its maker's name, and so are generic.
HOSTED = Engine("hosted", signatures=("Cerebras", "fireworks"))
GENERIC = Engine("generic")

ENGINES = {engine.name: engine for engine in (VLLM, DYNAMO, SGLANG, TENSORRT_LLM, LLAMACPP, OLLAMA, HOSTED, GENERIC)}


def engine_signed(owned_by: object) -> Engine:
    return next((engine for engine in ENGINES.values() if owned_by in engine.signatures), GENERIC)
