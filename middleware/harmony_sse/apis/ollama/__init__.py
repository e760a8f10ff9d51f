"""Ollama's own API. /api/chat is repaired in place on Ollama, and bridged to the chat route of any other engine."""

from ...base.codec import Json
from ...base.http import NDJSON
from ...base.ndjson import line_of
from ...engines import GENERIC, OLLAMA_CHAT, OLLAMA_GENERATE
from ...settings import Settings
from ...stream.protocols import MakeSource
from ..api import Api, Bridge, Native, Place, Use
from ..chat.generate import GenerateSource
from .request import OllamaRequest
from .sink import OllamaSink, error_body
from .source import OllamaPeeker, OllamaSource
from .to_chat import translate


def _use_for(request: Json, settings: Settings, place: Place) -> Use:
    """A host's /api/chat may be anything, so a mount leaves it to the host."""
    if place.is_mounted or place.engine.has_ollama_api or settings.mode == "observe":
        return Use.OFF
    return Use.SPARE if place.engine is GENERIC else Use.ALWAYS


_SOURCES: dict[str, MakeSource] = {OLLAMA_CHAT: OllamaSource, OLLAMA_GENERATE: GenerateSource}
API = Api(
    "ollama",
    OLLAMA_CHAT.removeprefix("/"),
    Native(OllamaRequest(), _SOURCES, lambda _: OllamaSink, OllamaPeeker),
    Bridge(_use_for, translate),
    error_body=error_body,
    stream_type=NDJSON,
    error_event=line_of,
    others_under="v1/",
    marked_by=("model", "messages"),
    has_common_path=True,
    replays_call_ids=False,
    history_field="messages",
)
GENERATE = API._replace(
    route=OLLAMA_GENERATE.removeprefix("/"), native=None, bridge=None, marked_by=("model",), history_field="prompt"
)
