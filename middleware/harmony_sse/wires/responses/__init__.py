"""The Responses API: repaired in place, or bridged to the upstream's chat route."""

from ...harmony.ending import OnEmpty
from ..wire import Bridge, Native, Wire
from .bridge import sink_for
from .request import ResponsesRequest
from .sink import InPlaceSink
from .source import ResponsesPeeker, ResponsesSource
from .to_chat import to_chat

WIRE = Wire(
    "responses",
    ResponsesRequest.route,
    Native(ResponsesRequest(), {ResponsesRequest.route: ResponsesSource}, InPlaceSink, ResponsesPeeker),
    Bridge(lambda settings: settings.responses == "bridge", to_chat, sink_for),
    on_empty=OnEmpty.NEVER_COMPLETE,  # an empty `completed` would hide the failure
)
