"""Chat Completions, and /v1/completions as another way to get its turns."""

from ...base.sse import DONE
from ...engines import Tap
from ...request.upstream_request import COMPLETIONS, UpstreamRequest
from ...stream.protocols import Setup, Sink, Source
from ..api import Api, Native
from .logprobs import LogprobsSource
from .message_sink import MessageSink
from .request import ChatRequest
from .source import ChatPeeker, ChatSource, CompletionsSource
from .stream_sink import StreamSink


def _source(setup: Setup, request: UpstreamRequest) -> Source:
    return LogprobsSource(setup, request) if request.tap is Tap.LOGPROBS else ChatSource(setup, request)


def _sink(setup: Setup, streaming: bool) -> Sink:
    return StreamSink(setup) if streaming else MessageSink(setup)


NATIVE = Native(
    ChatRequest(), {ChatRequest.route: _source, COMPLETIONS: CompletionsSource}, lambda _: _sink, ChatPeeker
)
API = Api("chat", ChatRequest.route, NATIVE, may_stream_calls=True, last_event=DONE, history_field="messages")
INVOCATIONS = API._replace(route="invocations", others_under="v1/", marked_by=("messages",))  # SageMaker's
