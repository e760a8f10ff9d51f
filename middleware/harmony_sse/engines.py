"""What is known about each inference engine. No other module names one."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

DEFAULT_CONTEXT = 131_072  # both gpt-oss models
# Routes. One that begins with a slash stands at the server's root, and any other beside the chat route.
COMPLETIONS = "completions"
OLLAMA_CHAT = "/api/chat"
OLLAMA_GENERATE = "/api/generate"
_LLAMACPP_COMPLETIONS = "/v1/completions"  # the one without /v1 has another format
RAW_ROUTES = (COMPLETIONS, _LLAMACPP_COMPLETIONS, OLLAMA_GENERATE)
NDJSON_ROUTES = (OLLAMA_CHAT, OLLAMA_GENERATE)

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
    r"|Expected special token \(<\|start\|>\)",  # Fireworks
    re.IGNORECASE,  # Bedrock repeats the library's words in lower case
)
PARSE_ERROR_CODES = ("tool_use_failed", "output_parse_failed", "json_validate_failed")  # Groq
UNPARSED_REST = re.compile(r"Failed to parse input at pos \d+: (.*)", re.DOTALL | re.IGNORECASE)
AT_STOP_TOKEN = re.compile(r"Unexpected token (?:199999|200002|200012) while", re.IGNORECASE)

ADAPTER_HEADER = b"x-amzn-sagemaker-adapter-identifier"  # only /invocations reads it

LATE_TEXT_ID = "stream-end"  # of a chunk in which Dynamo sends what it held back, after the finish reason
OLLAMA_FINGERPRINT = "fp_ollama"
GPT_OSS_FAMILIES = ("gptoss", "gpt-oss")  # as Ollama names a model's architecture
RENDER_ONLY = "_debug_render_only"  # with this field, Ollama answers a chat request with its prompt
_CLOUD_TAG = re.compile(r"[:-]cloud$", re.IGNORECASE)
_MLX_CARD = {"id", "object", "created"}  # nothing in it names a server or an owner

STOP_STRING_FIELDS = ("stop_reason", "matched_stop")  # of a choice: vLLM's, and SGLang's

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

# How they refuse a request. These are matched in lower case.
ID_FIELDS = re.compile(r"(?:return_|completion_|\b)token_ids|nvext|extra_fields|sglext")
UNKNOWN_FIELD = re.compile(
    r"unsupported|unknown|unrecogni[sz]ed|unexpected (?:field|key|prop|arg|param)|extra|additional|no such"
    r"|not (?:support|permit|allow|accept|recogni[sz]e|take)"
)
CONTEXT_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|too long|too many tokens|(?:prompt|input|model) len|reduce the length"
)
PROMPT_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|maximum (?:model|allowed) length"
    r"|prompt length \(\d+\).{0,80} should not exceed",  # TensorRT-LLM
    re.IGNORECASE,
)
CONTEXT_LIMIT = re.compile(r"maximum context length (?:is|of) (\d{1,9}) tokens")
TOKENS_REQUESTED = re.compile(r"requested (?:a total of )?(\d{1,9}) tokens")  # SGLang adds its draft tokens
LIST_OF_FIELDS = re.compile(r"expected one of.*", re.DOTALL)  # it names fields that are not at fault
NO_ROUTE = re.compile(r"route|^(?:file |page )?not (?:found|implemented|allowed)\.?$")
NO_DESCRIPTION = re.compile(r"tooldescription\W+description")  # vLLM 0.12
BAD_ROLE = re.compile(r"(?:unknown|invalid|unexpected)(?: message)? role")
BAD_ARGUMENTS = re.compile(r"\barguments\b|expecting value")
BAD_CONTENT = re.compile(r"\bcontent\b(?!.(?:filter|polic|manage|moderat))")
BAD_TOOL_CHOICE = re.compile(r"tool.?choice")
REASONING_BESIDE_CONTENT = re.compile(r"both content and thinking")  # gpt-oss's own chat template


class Tap(Enum):
    """How an engine is asked for its tokens."""

    TOKEN_IDS = auto()
    NVEXT = auto()
    TEXT = auto()  # unasked: a real marker stands whole in one event of the stream, and a spelled one does not


class PromptField(Enum):
    """How an engine's chat route is asked for the prompt that it has made of a request."""

    WITH_IDS = auto()  # it comes first, with the tap
    NVEXT = auto()  # it comes last; from older releases only as a comment, which trips OpenAI's SDK in a gateway
    SGLEXT = auto()  # it comes last
    RENDER_ONLY = auto()  # it comes in place of a turn
    NONE = auto()  # only its `prompt_route` shows it


class Preference(Enum):
    """When the raw route loses less than the chat route, whose parser drops text silently."""

    NEVER = auto()
    WITHOUT_IDS = auto()  # in the releases whose chat route sends none
    ALWAYS = auto()


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    signatures: tuple[str, ...] = ()  # its `owned_by` in /v1/models
    packages: tuple[str, ...] = ()  # of its server, and of the layers that it installs there
    may_be_hosted: bool = False  # a provider may bill each request, and run tools such as a web search
    has_ollama_api: bool = False
    forgets_responses: bool = False  # its /v1/responses takes `store`, and stores nothing
    run_on_chars: int = 256  # that are read past the end of a turn before its generation is cancelled
    context_route: str = ""  # it tells the context that a model really has
    context_setting: str = ""  # what raises that

    # Its chat route.
    reasoning_field: str = "reasoning_content"  # where it writes reasoning, or "both"
    stop_string_field: str = "stop_reason"
    history_fields: tuple[str, ...] = ()  # where it reads replayed reasoning
    tap: Tap | None = None
    strict_tools: bool = False  # whether it enforces `strict` and `tool_choice` with a Harmony grammar
    checks_every_call: bool = False  # a grammar holds each to its tool's schema
    ignores_tool_choice: bool = False
    only_budget_field: str = ""  # where it ignores the other names for a budget
    streams_usage: bool = False  # without being asked to
    has_running_usage: bool = False  # it can put the usage so far on every chunk
    counts_reasoning: bool = False  # in its usage
    # Its prompt.
    prompt_field: PromptField | None = None
    prompt_route: str = ""  # it takes a chat request, and gives the same prompt with no generation
    takes_text: bool = False  # a prompt is shown and sent as text, so it needs no vocabulary
    cuts_prompt: bool = False  # to fit the context, and without a word
    has_template: bool = True  # if not, its prompt is known well enough to be rendered here
    default_effort: str = ""  # where it is not Harmony's
    between_parts: str = ""  # of one message's text
    strips_text: bool = False
    system_is_identity: bool = False  # `system` messages say who the model is, and all instructions go to the top
    replays_preamble_first: bool = False  # before the reasoning
    constrains_replayed_calls: bool = False
    shows_forbidden_tools: bool = False  # they stay in the prompt under `tool_choice: "none"`
    damages_history: bool = False
    drops_later_instructions: bool = False  # gpt-oss's own template reads one system message, at the top
    respells_tools: bool = False  # the model sees each name as an identifier

    # Its raw route.
    raw_route: str = COMPLETIONS
    completions: bool = False  # whether it is known to be fit for a rendered prompt
    completions_tap: Tap | None = None
    raw_fields: dict[str, Any] = field(default_factory=lambda: _RAW_OUTPUT)  # what makes it keep the markers
    schema_field: str = ""  # that holds its output to a JSON schema
    chat_only_fields: tuple[str, ...] = ()  # that it would refuse, ignore or answer less well
    max_top_logprobs: int | None = None  # where it gives fewer than chat does
    prefers_completions: Preference = Preference.NEVER

    @property
    def needs_vocabulary(self) -> bool:
        return self.completions and not self.takes_text


VLLM = Engine(
    "vllm",
    signatures=("vllm", "vllm-frontend-rs"),
    packages=("vllm", "prometheus_fastapi_instrumentator", "model_hosting_container_standards"),
    reasoning_field="reasoning",
    history_fields=("reasoning", "reasoning_content"),
    tap=Tap.TOKEN_IDS,
    strict_tools=True,
    has_running_usage=True,
    counts_reasoning=True,
    prompt_field=PromptField.WITH_IDS,  # its /tokenize ignores the request's effort
    replays_preamble_first=True,
    shows_forbidden_tools=True,
    completions=True,
    completions_tap=Tap.TOKEN_IDS,
    raw_fields=_RAW_AND_STOPPING,
    schema_field="response_format",
    chat_only_fields=("return_prompt_text",),
)
DYNAMO = Engine(
    "dynamo",
    signatures=("nvidia",),
    history_fields=("reasoning_content",),
    tap=Tap.NVEXT,
    has_running_usage=True,
    counts_reasoning=True,
    prompt_field=PromptField.NVEXT,
    damages_history=True,
    between_parts="\n",
    drops_later_instructions=True,
    completions=True,
    completions_tap=Tap.NVEXT,
    schema_field="guided_json",  # it refuses `response_format` there
    max_top_logprobs=5,
    prefers_completions=Preference.WITHOUT_IDS,
)
SGLANG = Engine(
    "sglang",
    signatures=("sglang",),
    packages=("sglang",),
    stop_string_field="matched_stop",
    has_running_usage=True,
    counts_reasoning=True,
    prompt_field=PromptField.SGLEXT,
    prompt_route="tokenize",
    damages_history=True,
    between_parts=" ",
    history_fields=("reasoning_content",),
    strict_tools=True,
    drops_later_instructions=True,
    completions=True,
    completions_tap=Tap.TOKEN_IDS,
    raw_fields=_RAW_AND_STOPPING,
    schema_field="response_format",
    chat_only_fields=(
        "input_ids", "logprobs", "return_input_ids_in_sglext", "return_meta_info", "return_output_ids_in_sglext",
        "return_prompt_token_ids", "return_sampling_mask", "return_token_ids",
    ),
    prefers_completions=Preference.ALWAYS,
)  # fmt: skip
TENSORRT_LLM = Engine(
    "tensorrt-llm",
    signatures=("tensorrt_llm",),
    packages=("tensorrt_llm",),
    reasoning_field="both",
    history_fields=("reasoning_content",),
    has_template=False,
    default_effort="low",
    between_parts="\n",
    strips_text=True,
    system_is_identity=True,
    constrains_replayed_calls=True,
    streams_usage=True,
    completions=True,
    raw_fields=_RAW_AND_STOPPING,
    schema_field="response_format",  # it drops that silently unless it was started with a guided_decoding_backend
    chat_only_fields=("cache_salt",),
    prefers_completions=Preference.ALWAYS,
)
LLAMACPP = Engine(
    "llamacpp",
    signatures=("llamacpp",),
    context_route="/props",
    context_setting="--ctx-size",
    history_fields=("reasoning_content",),
    checks_every_call=True,
    prompt_field=PromptField.NONE,
    prompt_route="/apply-template",
    takes_text=True,
    drops_later_instructions=True,
    raw_route=_LLAMACPP_COMPLETIONS,
    completions=True,
    completions_tap=Tap.TEXT,
    raw_fields={
        "preserved_tokens": [
            "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>",
        ]
    },
    schema_field="json_schema",  # it ignores `response_format` there
    chat_only_fields=("logprobs", "n_probs", "thinking_budget_tokens", "verbose"),
    prefers_completions=Preference.ALWAYS,
)  # fmt: skip
# A cloud model runs on another host, which may honour none of what makes a local one's raw route fit.
OLLAMA_CLOUD = Engine(
    "ollama",
    signatures=("library",),
    may_be_hosted=True,
    has_ollama_api=True,
    forgets_responses=True,
    run_on_chars=1024,  # a cancel can hang the server for every client
    reasoning_field="reasoning",
    history_fields=("reasoning",),
    ignores_tool_choice=True,
    only_budget_field="max_tokens",
)
OLLAMA = replace(
    OLLAMA_CLOUD,
    may_be_hosted=False,
    context_route="/api/ps",
    context_setting="OLLAMA_CONTEXT_LENGTH",
    prompt_field=PromptField.RENDER_ONLY,
    takes_text=True,
    cuts_prompt=True,
    respells_tools=True,
    raw_route=OLLAMA_GENERATE,
    completions=True,
    completions_tap=Tap.TEXT,
    schema_field="format",
    prefers_completions=Preference.ALWAYS,
)
# It drops a space at the start of its output. So it has no tap, with which a resume could begin inside a sentence.
MLX = Engine("mlx", takes_text=True, drops_later_instructions=True, raw_fields={}, chat_only_fields=("logprobs",))
LM_STUDIO = Engine(
    "lmstudio", signatures=("organization_owner",), reasoning_field="reasoning", takes_text=True, raw_fields={}
)
# Providers give no tokens and take no rendered prompt. Most sign a model with its maker's name, and so are generic.
HOSTED = Engine("hosted", signatures=("Cerebras", "fireworks"), may_be_hosted=True)
GENERIC = Engine("generic", may_be_hosted=True)

ENGINES = {
    engine.name: engine
    for engine in (VLLM, DYNAMO, SGLANG, TENSORRT_LLM, LLAMACPP, OLLAMA, MLX, LM_STUDIO, HOSTED, GENERIC)
}


def path_of(route: str) -> str:
    """On an engine that stands behind no prefix."""
    return route if route.startswith("/") else f"/v1/{route}"


def engine_with(tap: Tap | None) -> Engine:
    """The first whose chat route sends its tokens in that way."""
    return next((engine for engine in ENGINES.values() if tap and engine.tap is tap), GENERIC)


def engine_of_listing(cards: Collection[dict[str, Any]]) -> Engine | None:
    """For the engines that have no signature of their own."""
    if all(map(_is_ollamas, cards)):
        return OLLAMA
    return MLX if all(card.keys() == _MLX_CARD for card in cards) else None


def _is_ollamas(card: dict[str, Any]) -> bool:
    """It signs each [host/][namespace/]model:tag with its namespace."""
    *path, model = str(card.get("id")).split("/")
    return ":" in model and card.get("owned_by") == (path[-1] if path else OLLAMA.signatures[0])


def engine_signed(owned_by: object) -> Engine:
    return next((engine for engine in ENGINES.values() if owned_by in engine.signatures), GENERIC)


@dataclass(frozen=True, slots=True)
class Model:
    """What is known about one model of the upstream."""

    engine: Engine = GENERIC
    names: tuple[str, ...] = ()  # its own, and those of the model that it stands for or adapts
    context: int = DEFAULT_CONTEXT

    def by_name(self, name: str) -> Model:
        """As a request of that name gets it. Ollama runs a cloud model without listing it."""
        is_in_the_cloud = self.engine is OLLAMA and _CLOUD_TAG.search(name)
        return replace(self, engine=OLLAMA_CLOUD) if is_in_the_cloud else self
