"""For any request of the SDKs' own types, the chat request is of OpenAI's, and for any turn so is the response."""

import json
import re

from anthropic.types import MessageCreateParams
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import CompletionCreateParams
from openai.types.responses import ResponseCreateParams
from pydantic import TypeAdapter

from harmony_sse.apis.api import Context
from harmony_sse.apis.messages import to_chat as messages_to_chat
from harmony_sse.apis.responses import to_chat as responses_to_chat
from harmony_sse.engines import ENGINES
from tests.support import messages, responses
from tests.support.harness import call_delta, stream

CHAT, RESPONSES, MESSAGES = map(TypeAdapter, (CompletionCreateParams, ResponseCreateParams, MessageCreateParams))
EXAMPLES = settings(max_examples=60, deadline=None)


def of(**fields):
    """An object. Fields whose names end in an underscore may be absent, and values that are no strategy are fixed."""
    fields = {key: value if isinstance(value, st.SearchStrategy) else st.just(value) for key, value in fields.items()}
    optional = {key[:-1]: value for key, value in fields.items() if key.endswith("_")}
    return st.fixed_dictionaries({key: value for key, value in fields.items() if key[-1] != "_"}, optional=optional)


def some(*kinds, least=0):
    return st.lists(st.one_of(kinds), min_size=least, max_size=4)


# Each text has a mark, by which it is looked for in the result.
TEXT = st.builds("T{}T{}".format, st.integers(0, 10**9), st.text('é"\\\n <|>', max_size=4))
NAME, ID = st.sampled_from(["tides", "moon-phase"]), st.sampled_from("abc")
SCHEMA = {"type": "object", "properties": {}}
ENGINE = st.sampled_from([Context(engine) for engine in ENGINES.values()])

PARTS = TEXT | some(of(type="input_text", text=TEXT))
FUNCTION = of(type="function", name="tides", parameters=SCHEMA, strict=st.booleans(), description_=TEXT)
CUSTOM = of(type="custom", name="patch", description_=TEXT)
SPACE = of(type="namespace", name="sea", description=TEXT, tools=st.tuples(FUNCTION, CUSTOM).map(list))
RESPONSES_REQUESTS = of(
    model="gpt-oss",
    instructions_=TEXT,
    input=TEXT
    | some(
        of(role=st.sampled_from(["user", "system", "developer"]), content=PARTS),
        of(role="assistant", content=TEXT, phase_=st.sampled_from(["commentary", "final_answer"])),
        of(type="reasoning", id="rs", summary=[], content=some(of(type="reasoning_text", text=TEXT))),
        of(type="function_call", call_id=ID, name=NAME, arguments=TEXT, namespace_="sea"),
        of(type="custom_tool_call", call_id=ID, name=NAME, input=TEXT),
        of(type=st.sampled_from(["function_call_output", "custom_tool_call_output"]), call_id=ID, output=PARTS),
        least=1,
    ),
    tools=st.tuples(FUNCTION, CUSTOM, SPACE, of(type="web_search")).flatmap(st.permutations),
    tool_choice_=st.sampled_from(["auto", "none", "required", {"type": "custom", "name": "patch"}]),
    reasoning_=of(effort_=st.sampled_from(["low", "xhigh"]), summary_="auto"),
    text_=of(verbosity_="low", format_=of(type="json_schema", name="n", schema=SCHEMA)),
    max_output_tokens_=st.integers(1, 99),
    temperature_=st.floats(0, 2),
    store_=st.booleans(),
)

BLOCK = of(type="text", text=TEXT, cache_control_={"type": "ephemeral"})
RESULT = of(type="tool_result", tool_use_id=ID, content_=TEXT | some(BLOCK), is_error_=st.booleans())
USER = of(role="user", content=TEXT | some(BLOCK, RESULT))
USE = of(type="tool_use", id=ID, name=NAME, input=of(a_=TEXT))
ASSISTANT = of(role="assistant", content=TEXT | some(BLOCK, USE, of(type="thinking", thinking=TEXT, signature="")))
HISTORY = some(USER, ASSISTANT, of(role="system", content=TEXT))
MESSAGES_REQUESTS = of(
    model="gpt-oss",
    max_tokens=st.integers(1, 99),
    system_=TEXT | some(BLOCK),
    messages=st.builds(lambda history, last: [*history, last], HISTORY, USER),
    tools=some(of(name=NAME, input_schema=SCHEMA, description_=TEXT, strict_=st.booleans()), least=1),
    tool_choice_=of(type="any", disable_parallel_tool_use_=True) | of(type="auto") | of(type="tool", name=NAME),
    stop_sequences_=some(TEXT),
    thinking_=of(type=st.sampled_from(["adaptive", "disabled"])) | of(type="enabled", budget_tokens=1024),
    output_config_=of(effort_=st.sampled_from(["low", "max"]), format_=of(type="json_schema", schema=SCHEMA)),
    metadata_=of(user_id="u"),
)


def validate(adapter, request):
    """The SDKs' lists are lazy, so they are checked only as they are read."""

    def read(value):
        for item in value.values() if isinstance(value, dict) else value:
            if hasattr(item, "__iter__") and not isinstance(item, str):
                read(item)

    read(adapter.validate_python(request))


def check(adapter, translate, request, context):
    validate(adapter, request)
    before = json.dumps(request)
    chat = translate(request, context).chat
    validate(CHAT, chat)
    assert json.dumps(request) == before
    assert set(re.findall(r"T\d+T", before)) == set(re.findall(r"T\d+T", json.dumps(chat)))


@EXAMPLES
@given(RESPONSES_REQUESTS, ENGINE)
def test_a_responses_request_loses_no_text(request, context):
    check(RESPONSES, responses_to_chat.translate, request, context)


@EXAMPLES
@given(MESSAGES_REQUESTS, ENGINE)
def test_a_messages_request_loses_no_text(request, context):
    check(MESSAGES, messages_to_chat.translate, request, context)


@EXAMPLES
@given(some(TEXT), some(TEXT), some(of(a_=TEXT)), st.booleans(), st.booleans())
def test_any_turn_has_the_sdks_types_and_the_same_parts(thoughts, words, arguments, streamed, is_cut):
    calls = [call_delta(json.dumps(value), "tides", at) for at, value in enumerate(arguments)]
    deltas = [*({"reasoning": text} for text in ["So", *thoughts]), "Hi", *words, *calls]
    script = stream(*deltas, finish="length" if is_cut else "stop")
    texts = ("".join(["So", *thoughts]), "".join(["Hi", *words]))

    *said, made, status = responses.assemble_response(responses.ask(script, streamed=streamed, responses="bridge"))
    assert (*said, [json.loads(text) for _, text in made]) == (*texts, arguments)
    assert status == ("incomplete" if is_cut else "completed")

    *said, made, reason = messages.brief(messages.ask(script, streamed=streamed))
    assert (*said, [value for _, value in made]) == (*texts, arguments)
    assert reason == ("max_tokens" if is_cut else "tool_use" if arguments else "end_turn")
