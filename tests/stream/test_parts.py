"""A new filter and a new API each take one row, and no other change."""

import json

import pytest

from harmony_sse import Answer
from harmony_sse.apis import APIS
from harmony_sse.apis.api import Api, Bridge, Translation, Use
from harmony_sse.stream.filters import FILTERS
from harmony_sse.stream.protocols import FastFilter, Filter, Sink
from tests.support.harness import FINAL, MODEL, RESPONSES, THINK, run, stream
from tests.support.responses import assemble_response, message_item, response_stream
from tests.support.tapped import FAIL, completion, in_step, said, tapped

WORDS = ["a "] * 20 + ["secret", " b"]


class Redact(Filter):
    def feed(self, events, origin):
        return [Answer("***") if event == Answer("secret") else event for event in events]


class FastRedact(Redact, FastFilter):
    acts_on = (Answer,)

    def holds_back(self, text):
        return None if text == "secret" else 0


class AnswerLines(Sink):
    """A line of JSON for each text of the answer, and one for the ending."""

    def __init__(self, setup, streaming):
        pass

    def feed(self, events, origin, is_undecided):
        return b"".join(self.line(event.text) for event in events if isinstance(event, Answer))

    def finish(self, ending, usage):
        return self.line(ending.failure.message if ending.failure else ending.reason)

    def line(self, text):
        return f"data: {json.dumps(text)}\n\n".encode()


def translate(request, context):
    messages = [{"role": "user", "content": request["question"]}]
    return Translation({"model": request["model"], "stream": True, "messages": messages}, AnswerLines)


@pytest.fixture(params=[Redact, FastRedact])
def redacting(request):
    FILTERS.append(lambda setup: request.param())
    yield
    FILTERS.pop()


@pytest.fixture
def lines():
    APIS.append(Api("lines", "lines", bridge=Bridge(lambda *_: Use.FIRST, translate)))
    yield
    APIS.pop()


def test_a_filter_sees_text_before_the_fast_path_sends_it(redacting):
    assert run(stream(*WORDS)).brief[1] == "a " * 20 + "*** b"
    assert run(stream(THINK, FINAL, *WORDS)).brief[1] == "a " * 20 + "*** b"
    steps = in_step(({"reasoning": "Think."}, THINK), FINAL, *said("content", *WORDS))
    assert run(steps, owner="vllm").brief[1] == "a " * 20 + "*** b"


@pytest.mark.parametrize(
    ("script", "way"), [(response_stream(message_item(*WORDS)), "repair"), (stream(*WORDS), "bridge")]
)
def test_a_filter_for_chat_serves_responses_too(redacting, script, way):
    result = run(script, path=RESPONSES, request={"messages": None, "input": "Go."}, responses=way)
    assert assemble_response(result)[1] == "a " * 20 + "*** b"


def test_a_bridged_api_gets_tap_and_resume(lines):
    request = json.dumps({"model": MODEL, "question": "Go."}).encode()
    result = run(tapped(THINK, FAIL), completion("Hi<|return|>"), path="/v1/lines", request=request, owner="vllm")
    assert result.events == ["Hi", "stop"]
    assert result.upstream.paths == ["chat/completions", "completions"]
