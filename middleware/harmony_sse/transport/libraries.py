"""httpx and httpx2 have the same names and share no class. Neither is imported here: each request shows its own."""

from __future__ import annotations

import functools
import sys
from typing import Any

_NAMES = ("httpx", "httpx2")

AnyTransport: Any = object  # as a base, it lets a type checker take a class for the transport of either library


def library_of(request: Any) -> Any:
    packages = (kind.__module__.partition(".")[0] for kind in type(request).__mro__)
    return sys.modules[next(name for name in packages if name in _NAMES)]


@functools.cache
def as_subclass(ours: type, theirs: type) -> type:
    """A client checks that a response's stream is of its own library."""
    return type(ours.__name__, (ours, theirs), {})


class DefaultClients:
    """What requests are sent with where no inner transport is given.

    They are clients, as only a client reads HTTP_PROXY and NO_PROXY, and one that is given a transport does not.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._clients: dict[str, Any] = {}

    def send(self, request: Any) -> Any:
        library = library_of(request)
        if library.__name__ not in self._clients:
            limits = library.Limits(max_connections=1000, max_keepalive_connections=100)  # as the SDKs have them
            self._clients.setdefault(library.__name__, getattr(library, self._kind)(limits=limits))
        no_auth = library.Auth()  # the request has its credentials, which those in its URL must not replace
        return self._clients[library.__name__].send(request, stream=True, auth=no_auth)

    def take_all(self) -> list[Any]:
        clients = list(self._clients.values())
        self._clients = {}
        return clients
