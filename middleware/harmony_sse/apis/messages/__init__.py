"""Anthropic's Messages API, bridged to the upstream's chat route."""

from functools import partial

from ...base.codec import Json
from ...base.sse import event_of
from ...harmony.read.ending import OnEmpty
from ...settings import Settings
from ..api import Api, Bridge, Place, Use
from .sink import error_body
from .to_chat import headers_for_chat, translate, translate_for_counting


def _use_for(request: Json, settings: Settings, place: Place) -> Use:
    is_wanted = settings.messages == "bridge" or (settings.messages == "auto" and place.has_route)
    return Use.FIRST if is_wanted else Use.OFF


API = Api(
    "messages",
    "v1/messages",
    bridge=Bridge(_use_for, translate, headers_for_chat),
    on_empty=OnEmpty.NEVER_COMPLETE,  # an empty `end_turn` would hide the failure
    error_body=error_body,
    error_event=partial(event_of, name=b"error"),
    others_under="v1/",
    marked_by=("model",),
)
COUNT_TOKENS = API._replace(
    route="v1/messages/count_tokens",
    bridge=Bridge(_use_for, translate_for_counting, headers_for_chat),
    count_field="input_tokens",
)
