"""The middleware as a transport for httpx and httpx2, inside a client.

`call.py` plays the server to the middleware, and the app behind it. `asynchronous.py` and `blocking.py` do its I/O.
"""

from .asynchronous import AsyncHarmonyTransport
from .blocking import HarmonyTransport

__all__ = ["AsyncHarmonyTransport", "HarmonyTransport"]
