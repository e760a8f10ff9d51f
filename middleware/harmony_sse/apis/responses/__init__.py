"""The Responses API: repaired in place, or bridged to the upstream's chat route."""

from ...base.codec import Json
from ...harmony.read.ending import OnEmpty
from ...settings import Settings
from ..api import Api, Bridge, Native, Place, Use
from .references import keys_wanted
from .request import ResponsesRequest
from .sink import in_place_sink_for
from .source import ResponsesPeeker, ResponsesSource
from .to_chat import translate


def _use_for(request: Json, settings: Settings, place: Place) -> Use:
    if settings.responses != "auto":
        return Use.ALWAYS if settings.responses == "bridge" else Use.OFF
    if not place.has_route:
        return Use.OFF
    needs_no_store = request.get("store") is False or settings.memory != "off"
    return Use.FIRST if needs_no_store or place.engine.forgets_responses else Use.SPARE


API = Api(
    "responses",
    ResponsesRequest.route,
    Native(
        ResponsesRequest(),
        {ResponsesRequest.route: ResponsesSource},
        in_place_sink_for,
        ResponsesPeeker,
        takes_remembered_reasoning=False,
    ),
    Bridge(_use_for, translate, references=keys_wanted),
    on_empty=OnEmpty.NEVER_COMPLETE,  # an empty `completed` would hide the failure
    marked_by=("model", "input"),
    reference_field="previous_response_id",
)
