"""A request goes to the upstream's own route for its format, or over the bridge to chat. This decides which.

The other course may be taken once, if the upstream turns the first away.
"""

from __future__ import annotations

from typing import NamedTuple

from ..apis.api import Api, Context, NeedsRoute, Translation, Use
from ..base.codec import Json, dumps, loads
from ..base.errors import BadRequest
from ..request.refusals import REFUSED, ErrorResponse


class Course(NamedTuple):
    request: Json  # as the upstream is to get it
    body: bytes
    translation: Translation | None = None  # None on the upstream's own route


class Courses(NamedTuple):
    api: Api
    body: bytes  # the client's
    use: Use
    context: Context

    def first(self, request: Json) -> Course:
        own = Course(request, self.body)
        if self.use in (Use.OFF, Use.SPARE):
            return own
        try:
            translation = self._translate(request)
        except NeedsRoute:
            return own
        except BadRequest:
            if self.use is Use.ALWAYS or self.api.native is None:
                raise
            return own  # the upstream may know better
        may_do_more = translation.leaves_out_features and self.context.engine.may_host_tools
        return own if may_do_more else _bridged(translation)

    def instead_of_own(self, error: ErrorResponse) -> Course | None:
        is_missing = error.lacks_the_route
        if self.use is Use.OFF or not (is_missing or error.status in REFUSED):
            return None
        try:
            translation = self._translate(loads(self.body))
        except NeedsRoute as needs:
            if not is_missing:
                return None
            problem = f"needs a /{self.api.route} route of the upstream's own, and it has none"
            raise BadRequest(needs.field, problem) from None
        except BadRequest:
            if not is_missing:
                return None
            raise
        return _bridged(translation) if is_missing or translation.leaves_out_features else None

    def instead_of_bridge(self, error: ErrorResponse) -> Course | None:
        """Where no setting has asked for the bridge, it must not fail a request that the upstream could serve."""
        if self.use is not Use.FIRST:
            return None
        may_be_our_doing = self.api.native is not None and error.may_differ_by_route
        return Course(loads(self.body), self.body) if error.lacks_the_route or may_be_our_doing else None

    def _translate(self, request: Json) -> Translation:
        if self.api.bridge is None:
            raise NeedsRoute("model")
        return self.api.bridge.translate(request, self.context)


def _bridged(translation: Translation) -> Course:
    return Course(translation.chat, dumps(translation.chat), translation)
