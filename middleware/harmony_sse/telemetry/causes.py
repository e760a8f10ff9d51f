"""Why a response was not healthy."""

from __future__ import annotations

from typing import get_args

from ..base.codec import as_object
from ..base.errors import TOO_LONG, Failure
from ..harmony.read.ending import Ending
from ..repairs import Cause, Repair

CAUSES: tuple[Cause, ...] = get_args(Cause)

# These change the shape on the wire, adapt a request, or do what was asked for. The turn itself was sound.
HARMLESS = frozenset((
    Repair.RESPONSE_SHAPE, Repair.TOOL_CALL_SHAPE, Repair.FINISH_REASON, Repair.CONTENT_LIST, Repair.HISTORY,
    Repair.REASONING_EFFORT, Repair.HOSTED_TOOL, Repair.VERBOSITY, Repair.TOOL_IMAGE, Repair.RESTORED_REASONING,
    Repair.STOP_STRING, Repair.REASONING_CAP, Repair.ATTACHMENT,
))  # fmt: skip

_OF_CODE: dict[str, Cause] = {
    "cut_tool_call": "cut_call",
    "lost_tool_call": "lost_call",
    "bad_tool_call": "bad_call",
    "upstream_unavailable": "upstream_unreachable",
    TOO_LONG: "prompt_too_long",
    "harmony_error": "parse_error",
}
# The first that applies says most.
_OF_REPAIR: dict[Repair, Cause] = {
    Repair.LOOP: "loop",
    Repair.FORCED_CALL: "no_call",
    Repair.BAD_CALL: "bad_call",
    Repair.MISSED_SCHEMA: "missed_schema",
    Repair.BAD_ANSWER: "bad_answer",
    Repair.LOST_RECIPIENT: "lost_call",
    Repair.SALVAGED: "parse_error",
    Repair.CUT_CALL: "cut_call",
}


def cause_of_failure(failure: Failure) -> Cause:
    """The proxy's own failures come back as an upstream's do, with their cause in the error object."""
    if failure.parse_error:
        return "parse_error"
    for name in (failure.cause, as_object(failure.original).get("cause"), _OF_CODE.get(failure.code, failure.code)):
        if name in CAUSES:
            return CAUSES[CAUSES.index(name)]
    return "upstream_error"


def cause_of_turn(failed: Ending | None, repairs: set[Repair]) -> Cause:
    """`failed` is the ending of the first generation that failed, if one did."""
    if failed and failed.failure:
        return cause_of_failure(failed.failure)
    usual: Cause = "empty_turn" if failed else "malformed_output"
    return next((cause for repair, cause in _OF_REPAIR.items() if repair in repairs), usual)
