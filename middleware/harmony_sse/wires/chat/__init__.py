"""Chat Completions, and /v1/completions as another way to get its turns."""

from ...base.sse import DONE
from ...pipeline.parts import Setup, Sink
from ...request.upstream_request import COMPLETIONS
from ..wire import Native, Wire
from .message_sink import MessageSink
from .request import ChatRequest
from .source import ChatPeeker, ChatSource, CompletionsSource
from .stream_sink import StreamSink


def _sink(setup: Setup, streaming: bool) -> Sink:
    return StreamSink(setup) if streaming else MessageSink(setup)


NATIVE = Native(ChatRequest(), {ChatRequest.route: ChatSource, COMPLETIONS: CompletionsSource}, _sink, ChatPeeker)
WIRE = Wire("chat", ChatRequest.route, NATIVE, may_stream_calls=True, last_event=DONE)
