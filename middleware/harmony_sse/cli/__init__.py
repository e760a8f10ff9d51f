"""The `harmony-sse` command. Needs the extra `server`."""

from __future__ import annotations

import sys

_EXTRA_OF = {"grpc": "grpc", "grpc_health": "grpc", "google": "grpc"} | dict.fromkeys(
    ("aiohttp", "click", "prometheus_client", "rich", "sse_starlette", "uvicorn", "yarl"), "server"
)


def main() -> None:
    try:
        from .commands import commands

        commands()
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        sys.exit(f'harmony-sse: this needs harmony-sse[{extra}]; in a checkout, run: pip install ".[{extra}]"')
