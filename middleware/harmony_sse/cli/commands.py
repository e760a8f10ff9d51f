"""Arguments and exit statuses. Each command's module is imported only when it runs."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, BinaryIO

import click

from ..proxy.options import ProxyOptions, base_url, tls_trusting
from ..settings import OPTIONS, PREFIX, Settings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="harmony-sse")
def commands() -> None:
    """Repairs gpt-oss (Harmony) chat streams."""


def _setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A flag for every option. The values stay text, as the options check themselves."""
    for option in reversed((*fields(ProxyOptions), *OPTIONS)):
        flag = option.name.replace("_", "-")
        if isinstance(option.default, bool):
            add_flag = click.option(f"--{flag}/--no-{flag}", default=None, help=_help(option))
        else:
            add_flag = click.option(f"--{flag}", metavar=_metavar(option), help=_help(option))
        command = add_flag(command)
    return command


def _help(option: Field[Any]) -> str:
    about: str = option.metadata["about"]
    default = option.default
    shown = ",".join(default) if isinstance(default, tuple) else str(default).lower()
    return f"{about}  [default: {shown}]" if shown else about


def _metavar(option: Field[Any]) -> str:
    if choices := option.metadata["choices"]:
        return "|".join(choices)
    return "N" if isinstance(option.default, int | float) else "TEXT"


@commands.command()
@_setting_flags
def serve(**flags: Any) -> None:
    """Run as a proxy in front of an engine. Each flag has a variable: --on-empty is HARMONY_SSE_ON_EMPTY."""
    for name, value in flags.items():
        if value is not None:
            os.environ[PREFIX + name.upper()] = str(value)
    try:
        options = ProxyOptions.load()
        settings = Settings.load()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if settings.memory == "local" and options.workers > 1:
        raise click.UsageError("workers cannot share --memory local, and would lose references: use --memory redis://…")
    from .serve import run

    run(options, settings)


@commands.command()
@click.option("--serve", is_flag=True, help="Keep the scripted engine up afterwards, for curl or an SDK.")
@click.option("--port", type=click.IntRange(0, 65535), help="The port.  [default: 8000 with --serve, else any]")
def demo(serve: bool, port: int | None) -> None:
    """Show what a client receives without and with the middleware. Offline, from scripted output."""
    from .demo import run

    logging.getLogger("harmony_sse").setLevel(logging.WARNING if serve else logging.ERROR)
    if port is None:
        port = 8000 if serve else 0
    try:
        run(serve, port)
    except OSError as error:
        raise click.ClickException(f"cannot listen: {error.strerror}; choose another --port") from None


@commands.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--tools", default="", metavar="NAMES", help="The request's tools, with commas between.")
@click.option("--no-tools", is_flag=True, help="The request offered no tools, so nothing is a call.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each turn, for scripts.")
@click.option("--case", "as_case", is_flag=True, help="Print a recorded turn as a conformance case.")
def replay(file: BinaryIO, tools: str, no_tools: bool, as_json: bool, as_case: bool) -> None:
    """Repair a recorded turn, a saved stream or response, raw Harmony or token ids, from FILE or standard input."""
    from .pasted.found import Unreadable
    from .replay import run

    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    names = [name.strip() for name in tools.split(",") if name.strip()]
    try:
        run(file, None if no_tools else names, as_json, as_case)
    except Unreadable as error:
        raise click.ClickException(str(error)) from None


@commands.command()
@click.argument("url")
@click.option("--model", help="The model to try.  [default: the first gpt-oss that the engine lists]")
@click.option("--api-key", envvar=f"{PREFIX}API_KEY", show_envvar=True, help="Sent as a bearer token.")
@click.option("--ca-file", envvar=f"{PREFIX}CA_FILE", default="", help="Certificates to trust for an https engine.")
@click.option("--timeout", type=click.FloatRange(0.1), default=60.0, show_default=True, help="Seconds for a request.")
def doctor(url: str, model: str | None, api_key: str | None, ca_file: str, timeout: float) -> None:
    """Try an engine with a few small requests, and say what works. Exits 0 only if all is well."""
    try:
        url = base_url(url)
        tls = tls_trusting(ca_file)
        settings = Settings.load()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if api_key and not api_key.strip().isprintable():
        raise click.UsageError("the API key holds a control character")
    from .doctor import run
    from .probe import Connection

    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    all_is_well = run(Connection(url, api_key, timeout, tls), model, settings)
    sys.exit(0 if all_is_well else 1)
