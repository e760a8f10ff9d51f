"""The `harmony-sse` command. Needs the extra `server`."""

from __future__ import annotations

import sys

_EXTRA_OF = {
    "aiohttp": "server",
    "click": "server",
    "httptools": "server",
    "prometheus_client": "server",
    "rich": "server",
    "sse_starlette": "server",
    "uvicorn": "server",
    "yarl": "server",
    "google": "grpc",
    "grpc": "grpc",
    "grpc_health": "grpc",
}


def main() -> None:
    try:
        from .commands import commands

        commands()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = _EXTRA_OF.get(package)
        if extra is None:
            raise
        sys.exit(f'harmony-sse: this needs harmony-sse[{extra}]; in a checkout, run: pip install ".[{extra}]"')
