"""Chat Completions, and the engines' raw routes as other ways to get its turns."""

from ...base.sse import DONE
from ...engines import OLLAMA_GENERATE, RAW_ROUTES
from ...request.upstream_request import UpstreamRequest
from ...stream.protocols import MakeSource, Setup, Sink, Source
from ..api import Api, Native
from .generate import GenerateSource
from .message_sink import MessageSink
from .request import ChatRequest
from .source import ChatPeeker, ChatSource, CompletionsSource
from .stream_sink import StreamSink
from .token_text import TokenTextSource


def _raw_source(setup: Setup, request: UpstreamRequest) -> Source:
    if request.route == OLLAMA_GENERATE:
        return GenerateSource(setup, request)
    return TokenTextSource(setup, request) if setup.model.engine.takes_text else CompletionsSource(setup, request)


def _sink(setup: Setup, streaming: bool) -> Sink:
    return StreamSink(setup) if streaming else MessageSink(setup)


_SOURCES: dict[str, MakeSource] = {ChatRequest.route: ChatSource, **dict.fromkeys(RAW_ROUTES, _raw_source)}
NATIVE = Native(ChatRequest(), _SOURCES, lambda _: _sink, ChatPeeker)
API = Api("chat", ChatRequest.route, NATIVE, may_stream_calls=True, last_event=DONE, history_field="messages")
INVOCATIONS = API._replace(route="invocations", others_under="v1/", marked_by=("messages",))  # SageMaker's
