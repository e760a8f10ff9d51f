"""One validated object, from keyword arguments or HARMONY_SSE_* variables."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

from .engines import ENGINES
from .repairs import Report

PREFIX = "HARMONY_SSE_"
MIB = 1 << 20
REASONING_FIELDS = ("reasoning", "reasoning_content", "both")
# Read by the commands, and so no typing mistakes.
COMMAND_OPTIONS = (
    "upstream", "host", "port", "workers", "grpc_port", "connect_timeout", "read_timeout", "drain_timeout",
    "api_key",
)  # fmt: skip

_KUBERNETES_NAME = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

logger = logging.getLogger("harmony_sse")


def setting(default: Any, about: str, choices: Sequence[str] = (), least: int = 0) -> Any:
    return field(default=default, metadata={"about": about, "choices": choices, "least": least})


def _limit(default: int, about: str) -> Any:
    return setting(default, about, least=1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Every option of the middleware. `docs/settings.md` explains them."""

    models: Sequence[str] = setting(("*gpt?oss*", "*gptoss*"), "Model names to claim; * and ? are wildcards.")
    mode: str = setting("repair", "Repair, or only log and count.", ("repair", "observe"))
    engine: str = setting("auto", "The engine; auto asks /v1/models.", ("auto", *ENGINES))
    source: str = setting("chat", "The upstream route that serves chat.", ("chat", "completions"))
    responses: str = setting("repair", "How /v1/responses is served.", ("repair", "bridge"))
    tap: bool = setting(True, "Ask the engine for token ids.")
    resume: bool = setting(True, "Continue a failed turn through /v1/completions.")
    retries: int = setting(1, "Resumes and retries allowed for one request.")
    retry_budget: float = setting(0.2, "Their share of the last minute's requests.")
    on_empty: str = setting("pass", "What becomes of a chat turn that stays empty.", ("pass", "error"))
    tool_calls: str = setting("whole", "Send calls whole, or as they come.", ("whole", "stream"))
    reasoning_field: str = setting("auto", "The field for reasoning.", ("auto", *REASONING_FIELDS))
    keepalive: float = setting(3.0, "Seconds between empty deltas while text is held; 0 for none.")
    metrics: bool = setting(True, "Count in prometheus-client, where it is installed.")
    max_body_bytes: int = _limit(64 * MIB, "Limit on a request, and on an unstreamed response.")
    max_event_bytes: int = _limit(16 * MIB, "Limit on one SSE event.")
    max_arguments_bytes: int = _limit(8 * MIB, "Limit on one call's arguments.")
    max_held_chars: int = _limit(MIB, "Undecided text is placed once it passes this.")
    max_resume_bytes: int = _limit(MIB, "Sent text kept for a resume without token ids.")
    max_calls: int = _limit(128, "Limit on the calls in a turn.")
    max_choices: int = _limit(128, "Limit on the choices in a response.")
    on_repair: Callable[[Report], object] | None = None

    def __post_init__(self) -> None:
        for option in OPTIONS:
            object.__setattr__(self, option.name, checked(option, getattr(self, option.name)))
        if self.on_repair is not None and not callable(self.on_repair):
            raise ValueError("on_repair must be a function that takes a Report")

    @classmethod
    def load(cls, **options: Any) -> Settings:
        """Settings from `options`, then the environment, then the defaults."""
        names = [option.name for option in fields(cls)]
        if unknown := sorted(set(options) - set(names)):
            raise ValueError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(names)}")
        found = environment()
        for name in sorted(set(found) - {option.name for option in OPTIONS} - set(COMMAND_OPTIONS)):
            logger.warning("%r is not a setting of harmony-sse, and is ignored", PREFIX + name.upper())
        known: dict[str, Any] = {option.name: found[option.name] for option in OPTIONS if option.name in found}
        return cls(**known | options)

    def claims(self, *names: str) -> bool:
        """Whether any of a model's names, its own or its root's, is one of `models`."""
        return any(fnmatchcase(name[:1024].lower(), pattern) for name in names for pattern in self.models)


OPTIONS = tuple(option for option in fields(Settings) if option.metadata)


def environment() -> dict[str, str]:
    """Our variables by setting name, less what Kubernetes injects for a Service called harmony-sse."""
    return {
        name.removeprefix(PREFIX).lower(): value.strip()
        for name, value in os.environ.items()
        if name.startswith(PREFIX)
        and value.strip()
        and not _KUBERNETES_NAME.search(name)
        and not value.startswith(("tcp://", "udp://", "sctp://"))
    }


def checked(option: Field[Any], value: Any) -> Any:
    """The value in the option's own type. Text is accepted for each, as variables hold nothing else."""
    choices, least = option.metadata["choices"], option.metadata["least"]
    kind: type = type(option.default)
    word = value.strip().lower() if isinstance(value, str) else None
    if choices:
        valid = "one of " + ", ".join(choices)
        # "llama.cpp" and "tensorrt_llm" are how people write those names.
        result = next((c for c in choices if word and _letters(c) == _letters(word)), None)
    elif kind is str:
        valid, result = "text", value if isinstance(value, str) else None
    elif kind is bool:
        valid, result = "true or false", value if isinstance(value, bool) else _BOOLEANS.get(word or "")
    elif kind is tuple:
        valid, result = "a list of model names, or names with commas between", _patterns(value)
    else:
        valid = f"{'a whole number' if kind is int else 'a number'}, {least} or more"
        result = _number(value, kind, least)
    if result is None:
        raise ValueError(f"{option.name} ({PREFIX}{option.name.upper()}) must be {valid}, not {value!r}")
    return result


def _letters(word: str) -> str:
    return re.sub(r"[._-]", "", word)


def _patterns(value: Any) -> tuple[str, ...] | None:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(n, str) for n in names):
        return None
    return tuple(name.strip().lower() for name in names if name.strip())


def _number(value: Any, kind: type, least: int) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | kind):
        return None
    try:
        number = kind(value)
    except (ValueError, OverflowError):
        return None
    return number if least <= number < math.inf else None
