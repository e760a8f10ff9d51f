"""One validated object, from keyword arguments or HARMONY_SSE_* variables."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields, replace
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
    "api_key", "upstream_key", "client_key", "ca_file", "log_level", "log_format",
)  # fmt: skip

_REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
_MAX_NAME = 1024  # characters of a model's name that are matched
_KUBERNETES_NAME = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

logger = logging.getLogger("harmony_sse")


def setting(default: Any, about: str, choices: Sequence[str] = (), least: int = 0, *, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"about": about, "choices": choices, "least": least})


def _limit(default: int, about: str) -> Any:
    return setting(default, about, least=1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Every option of the middleware. `docs/settings.md` explains them."""

    # Which traffic
    models: Sequence[str] = setting(("*gpt?oss*", "*gptoss*"), "Model names to claim; * and ? are wildcards.")
    paths: Sequence[str] = setting((), "Other paths that take chat requests; * and ? are wildcards.")
    mode: str = setting("repair", "Repair, or only log and count.", ("repair", "observe"))
    # The upstream
    engine: str = setting("auto", "The engine; auto asks /v1/models.", ("auto", *ENGINES))
    source: str = setting("auto", "The upstream route that serves chat.", ("auto", "chat", "completions"))
    responses: str = setting("auto", "How /v1/responses is served.", ("auto", "repair", "bridge"))
    messages: str = setting("auto", "How /v1/messages is served.", ("auto", "bridge", "pass"))
    # Recovery
    tap: bool = setting(True, "Ask the engine for its tokens.")
    resume: bool = setting(True, "Continue a failed turn through the engine's raw route.")
    retries: int = setting(1, "Resumes and retries allowed for one request.")
    retry_budget: float = setting(0.2, "Their share of the last minute's requests.")
    stall_timeout: float = setting(0.0, "Seconds after which a silent stream has failed; 0 for never.")
    # Finishing a turn
    on_empty: str = setting("error", "What becomes of a chat turn that stays empty.", ("pass", "error"))
    on_bad_call: str = setting("auto", "Which bad calls fail a turn.", ("auto", "pass", "recover"))
    loop_chars: int = setting(32_768, "Reasoning that repeats itself for this long has failed; 0 for never.")
    max_reasoning_tokens: int = setting(0, "Reasoning is closed after this many tokens; 0 for never.")
    answer_reserve: int = setting(0, "Tokens of a request's budget that are kept for its answer.")
    # What the client gets
    tool_calls: str = setting("whole", "Send calls whole, or as they come.", ("whole", "stream"))
    reasoning_field: str = setting("auto", "The field for reasoning.", ("auto", *REASONING_FIELDS))
    keepalive: float = setting(3.0, "Seconds between signs of life while text is held; 0 for none.")
    # Memory
    memory: str = setting("off", "Where reasoning and responses are kept: off, local, or a redis:// URL.", secret=True)
    memory_seconds: int = _limit(3600, "How long an entry lasts after its last use.")
    max_memory_bytes: int = _limit(256 * MIB, "Limit on all the entries of a local memory.")
    max_entry_bytes: int = _limit(4 * MIB, "Limit on one entry of the memory.")
    # Telemetry
    metrics: bool = setting(True, "Count in prometheus-client, where it is installed.")
    on_repair: Callable[[Report], object] | None = None
    on_report: Callable[[Report], object] | None = None
    record: str = setting("", "A folder for a file about each turn that was not healthy.")
    max_recorded_files: int = _limit(1000, "Limit on the files in that folder.")
    max_recorded_bytes: int = _limit(256 * MIB, "Limit on their size together.")
    # Limits
    max_body_bytes: int = _limit(64 * MIB, "Limit on a request, and on an unstreamed response.")
    max_total_body_bytes: int = _limit(512 * MIB, "Limit on the bodies of all open requests together.")
    max_event_bytes: int = _limit(16 * MIB, "Limit on one SSE event, or line of NDJSON.")
    max_arguments_bytes: int = _limit(8 * MIB, "Limit on one call's arguments.")
    max_held_chars: int = _limit(MIB, "Undecided text is placed once it passes this.")
    max_resume_bytes: int = _limit(MIB, "Sent text kept for a resume without token ids.")
    max_calls: int = _limit(128, "Limit on the calls in a turn.")
    max_choices: int = _limit(128, "Limit on the choices in a response.")

    def __post_init__(self) -> None:
        for option in OPTIONS:
            object.__setattr__(self, option.name, checked(option, getattr(self, option.name)))
        object.__setattr__(self, "memory", _memory(self.memory))
        for name in ("on_repair", "on_report"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ValueError(f"{name} must be a function that takes a Report")
        if not all(path.startswith(("/", "*")) for path in self.paths):
            raise ValueError(f"paths ({PREFIX}PATHS) must each begin with / or *")

    @classmethod
    def load(cls, **options: Any) -> Settings:
        """Settings from `options`, then the environment, then the defaults."""
        names = [option.name for option in fields(cls)]
        if unknown := sorted(set(options) - set(names)):
            raise ValueError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(names)}")
        return cls(**_from_environment() | options)

    @classmethod
    def of(cls, settings: Settings | None, **options: Any) -> Settings:
        """Whole `settings` ignore the environment."""
        return replace(settings, **options) if settings else cls.load(**options)

    def claims(self, *names: str) -> bool:
        """Whether any of a model's names is one of `models`."""
        return any(fnmatchcase(name[:_MAX_NAME].lower(), pattern) for name in names for pattern in self.models)


OPTIONS = tuple(option for option in fields(Settings) if option.metadata)


def environment() -> dict[str, str]:
    """Our variables by setting name, less what Kubernetes injects for a Service called harmony-sse."""
    found = {}
    for name, value in os.environ.items():
        if not name.startswith(PREFIX) or _is_from_kubernetes(name, value):
            continue
        if text := value.strip():
            found[name.removeprefix(PREFIX).lower()] = text
    return found


def _is_from_kubernetes(name: str, value: str) -> bool:
    return bool(_KUBERNETES_NAME.search(name)) or value.startswith(("tcp://", "udp://", "sctp://"))


def _from_environment() -> dict[str, Any]:
    """The settings that variables give. Warns of each variable that nothing reads."""
    found = environment()
    names = {option.name for option in OPTIONS}
    for name in sorted(found):
        if name not in names and name not in COMMAND_OPTIONS:
            logger.warning("%r is not a setting of harmony-sse, and is ignored", PREFIX + name.upper())
    return {name: value for name, value in found.items() if name in names}


def checked(option: Field[Any], value: Any) -> Any:
    """The value in the option's own type. Text is accepted for each, as variables hold nothing else."""
    choices = option.metadata["choices"]
    least = option.metadata["least"]
    kind: type = type(option.default)
    result: object
    if choices:
        expected = "one of " + ", ".join(choices)
        result = _choice(value, choices)
    elif kind is str:
        expected = "text"
        result = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    elif kind is bool:
        expected = "true or false"
        result = _boolean(value)
    elif kind is tuple:
        expected = "a list of names, or names with commas between"
        result = _patterns(value)
    else:
        number = "a whole number" if kind is int else "a number"
        expected = f"{number}, {least} or more"
        result = _number(value, kind, least)
    if result is None:
        raise ValueError(f"{option.name} ({PREFIX}{option.name.upper()}) must be {expected}, not {value!r}")
    return result


def _memory(value: str) -> str:
    """No error here repeats the value, as a URL may hold a password."""
    value = value.strip()
    if value.lower() in ("off", "local"):
        return value.lower()
    name = f"memory ({PREFIX}MEMORY)"
    if not value.startswith(_REDIS_SCHEMES):
        raise ValueError(f"{name} must be off, local, or a URL that begins with {' or '.join(_REDIS_SCHEMES)}")
    try:
        from redis.connection import parse_url
    except ImportError:
        raise ValueError(f"{name} needs the extra `redis`: install harmony-sse[redis]") from None
    try:
        parse_url(value)  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError(f"{name} is no valid Redis URL") from None
    return value


def _choice(value: Any, choices: Sequence[str]) -> str | None:
    if not isinstance(value, str):
        return None
    # "llama.cpp" and "tensorrt_llm" are how people write those names.
    letters = _letters(value.strip().lower())
    return next((choice for choice in choices if _letters(choice) == letters), None)


def _letters(word: str) -> str:
    return re.sub(r"[._-]", "", word)


def _boolean(value: Any) -> bool | None:
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _patterns(value: Any) -> tuple[str, ...] | None:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        return None
    if not all(isinstance(name, str) for name in names):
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
